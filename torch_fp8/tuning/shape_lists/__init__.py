"""Reads lists of problems: MxNxK lines, tables, and TunableOp, AITER and hipBLASLt logs.

Every line that looks like a problem is read, refused or reported. A list is refused, because its
author can mend it. A log holds whatever a program printed, so there the line is reported.
"""

import csv
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from torch_fp8.tuning.problem import Problem
from torch_fp8.tuning.shape_lists import logs
from torch_fp8.tuning.shape_lists.sizes import (
    NAMED_SIZES,
    SHAPE,
    TIMES,
    Unread,
    excerpt,
    sized,
    without_comment,
)
from torch_fp8.tuning.shape_lists.tables import Table, scaling_in

__all__ = ["SHAPE", "is_log", "read", "sized"]

_MOST_LINES_NAMED = 20
_PUNCTUATION = ' \t\N{NO-BREAK SPACE},;|"`'
_BULLET = re.compile(r"^\s*(?:[-*+]|\d+[.)])\s+(?=[`\d])")
_LIKE_A_SHAPE = re.compile(
    rf"(?<![\w.,])\d[\w.,]{{0,20}}{TIMES}\d[\w.,]{{0,20}}{TIMES}\d"  # 1x2x3 among other text.
    rf"|^\W*\d+{TIMES}\w{{0,20}}{TIMES}"  # 1x2xK
    r"|^[-\s(\[\"|]*\d+[\s\"]*[\sx*\N{MULTIPLICATION SIGN},;|][\d\sx*,;|\")\]]*$"  # 1, 2, 3
    rf"|{NAMED_SIZES.pattern}",
    re.IGNORECASE,
)
_PART_OF_A_SHAPE = re.compile(rf"\d{TIMES}\d{{1,20}}\b")  # Mx2x3, but not 8x7B.
_DATE_OR_TIME = re.compile(r"\b\d{1,4}([-/.:])\d\d?\1\d{1,4}\b|\b\d\d?:\d\d\b")


def is_log(lines: Iterable[str]) -> bool:
    return any(map(_is_logged, lines))


def _is_logged(line: str) -> bool:
    """A comment may quote a call, and a log's own prefix may hold a #."""
    return bool(logs.LOGGED.search(line)) and not (
        _is_blank(line) or _shapes(without_comment(line))
    )


def _is_blank(line: str) -> bool:
    """A header may call its first column #."""
    if re.match(r"\|?\s*#\s*[,;|\t]", line) and re.search(r"\bk\b", line, re.IGNORECASE):
        return False
    return not (line.strip(_PUNCTUATION) and without_comment(line).strip())


def _shapes(line: str) -> list[tuple[str, ...]]:
    """The sizes on a line that holds nothing but shapes."""
    text = " ".join(_BULLET.sub("", line).strip(_PUNCTUATION).split())
    if match := SHAPE.fullmatch(text):
        return [match.groups()]
    words = re.split(r'[\s,;|"`]+', text)
    matches = [match for word in words if (match := SHAPE.fullmatch(word))]
    return [match.groups() for match in matches] if len(matches) == len(words) else []


class _Reader:
    def __init__(self, template: Problem, name: str, in_log: bool) -> None:
        self._template, self._in_log = template, in_log
        self._row_template = template._replace(scaling=scaling_in(name) or template.scaling)
        self._table: Table | None = None

    def skips(self, line: str) -> bool:
        return _is_blank(line) and not (self._table and self._table.is_row_behind_hash(line))

    def records(self, lines: list[str]) -> Iterator[tuple[int, str]]:
        """Each line and its number, with the lines of one row joined."""
        start = 0
        while start < len(lines):
            table = None if self._in_log or self.skips(lines[start]) else self._table
            parts = table.row_at(lines, start) if table else [lines[start]]
            yield start + 1, " ".join(parts)
            start += len(parts)

    def read(self, line: str) -> list[Problem]:
        if shapes := _shapes(without_comment(line)):
            return [sized(self._template, sizes) for sizes in shapes]
        if not self._in_log:
            return self._read_listed(line)
        try:
            return self._read_printed(line)
        except ValueError as error:
            raise Unread(error) from error

    def _read_listed(self, line: str) -> list[Problem]:
        if table := Table.headed_by(line):
            self._table = table
        elif self._table and self._table.is_row(line):
            return self._table.read(line, self._row_template)
        else:
            self._check_text(text := without_comment(line))
            numbers = re.findall(r"\d+(?:\.\d+)?", _DATE_OR_TIME.sub("", text))
            if len(numbers) >= 3 or _PART_OF_A_SHAPE.search(text):
                raise Unread(f"{excerpt(text)} is not MxNxK or a table's row")
        return []

    def _read_printed(self, line: str) -> list[Problem]:
        """A table in a log ends at the first line that does not fit it."""
        with suppress(ValueError):
            if table := Table.headed_by(line):
                # A sentence may hold the words, and hipblaslt-bench's own table is column-major.
                is_other = table.separator == " " or "transb" in table.names
                self._table = None if is_other else table
                return []
        if self._table and self._table.fits(line):
            return self._table.read(line, self._row_template) if self._table.is_row(line) else []
        self._table = None
        if logs.FRAGMENT.search(line):
            raise Unread(f"{excerpt(line)} is not a whole call of hipblaslt-bench or TunableOp")
        self._check_text(without_comment(line))
        return []

    def _check_text(self, text: str) -> None:
        if _LIKE_A_SHAPE.search(" ".join(text.split())):
            table = "it does not fit the header" if self._table else "no header names M, N and K"
            raise ValueError(f"{excerpt(text)} is not MxNxK, and {table}. A note goes after #")


def _summary(unread: list[tuple[int, str]]) -> str:
    (first, reason), *others = unread
    numbers = [str(number) for number, _ in others[:_MOST_LINES_NAMED]]
    numbers += ["..."] * (len(others) > len(numbers))
    more = f" (and {len(others)} more, at line {', '.join(numbers)})" * bool(others)
    return f"line {first}: {reason}{more}"


def read(lines: Iterable[str], template: Problem, name: str = "") -> Iterator[Problem]:
    """`template` supplies what a line leaves unsaid, and `name` is the file's. Titles, other log
    output and products that are not quantised are passed over."""
    lines = [line.rstrip("\r\n").lstrip("\N{ZERO WIDTH NO-BREAK SPACE}") for line in lines]
    reader, unread = _Reader(template, name, is_log(lines)), list[tuple[int, str]]()

    @contextmanager
    def at_line(number: int) -> Iterator[None]:
        try:
            yield
        except Unread as reason:
            unread.append((number, str(reason)))
        except (ValueError, csv.Error) as error:
            raise ValueError(f"line {number}: {error}") from error

    for number, line in reader.records(lines):
        # A table's row may name TunableOp and yet hold no call.
        if _is_logged(line) and (calls := logs.calls(line)):
            for call in calls:
                with at_line(number):
                    yield from logs.read(call, template)
        elif not reader.skips(line):
            with at_line(number):
                yield from reader.read(line)
    if unread:
        logging.getLogger(__name__).warning("%s: passed over %s", name or "list", _summary(unread))
