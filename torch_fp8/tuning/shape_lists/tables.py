"""Tables with the columns M, N and K: a spreadsheet's, Markdown's and AITER's.

A total that adds up is left out. A first cell such as #1 is a name, and any other row that starts
with # is a comment. With --heads, columns named heads, kv_heads, queries, page_size or causal take
the place of those options.

In AITER's tables, B is the batch and q_dtype_w the type. The scaling is from w_scale_block, or else
from blockscale, mxscale or mxfp8 in the kernel's or the file's name.
"""

import csv
import re
from contextlib import suppress
from itertools import pairwise
from typing import Any

import torch

from torch_fp8.formats import DTYPES, FP8_DTYPES, HALF_DTYPES, short_name
from torch_fp8.tuning.problem import ATTENTION_FIELDS, Problem, check_count
from torch_fp8.tuning.shape_lists.sizes import (
    NAMED_SIZES,
    Unread,
    excerpt,
    is_whole,
    number_in,
    sized,
    whole,
    without_comment,
)

_FOOTER = re.compile(r"((grand |sub-?)?totals?|sum):?", re.IGNORECASE)
_RULE = re.compile(r'[-=+:|,;"\s]+')
_MOST_LINES_IN_ROW = 32
_NUMBER_COLUMNS = {"m", "n", "k", "b", *(name.replace("_", "") for name in ATTENTION_FIELDS)}
_TRUTHS = {"true": True, "false": False, "yes": True, "no": False, "1": True, "0": False}
_SCALE_BLOCKS = {"128x128": "block", "1x128": "fine", "1x32": "mx", "32x32": "mx"}


def _cells(line: str, separator: str) -> list[str]:
    if separator == "|":  # Markdown's outer bars are optional, and its cells have no quotes.
        cells = re.split(r"(?<!\\)\|", line.strip().removeprefix("|").removesuffix("|"))
        return [cell.strip().strip("*`") for cell in cells]
    line = " ".join(line.split()) if separator == " " else line
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def scaling_in(name: str) -> str | None:
    """What the name of one of AITER's files or kernels says."""
    name = name.lower()
    if "blockscale" in name:
        return "mx" if "group32" in name else "block"
    return "mx" if "mxfp8" in name or "mxscale" in name else None


class Table:
    def __init__(self, separator: str, names: list[str]) -> None:
        self.separator, self.names = separator, names
        self._columns = [names.index(name) for name in "mnk"]
        # Of M, N and K: over all rows, and over those since the last footer.
        self._totals, self._subtotals = [0, 0, 0], [0, 0, 0]

    @classmethod
    def headed_by(cls, line: str) -> "Table | None":
        if len(line) > csv.field_size_limit() or not re.search(r"\bk\b", line, re.IGNORECASE):
            return None
        if NAMED_SIZES.search(without_comment(line)):  # It has the three names, but is a problem.
            return None
        for text in dict.fromkeys((line, without_comment(line))):
            for separator in ",;\t| ":
                names = [re.sub(r'[ _"-]', "", cell.lower()) for cell in _cells(text, separator)]
                if {"m", "n", "k"} <= set(names):
                    if any(names.count(name) > 1 for name in "mnk"):
                        raise ValueError("the header names one of M, N and K twice")
                    return cls(separator, names)
        return None

    def fits(self, line: str) -> bool:
        """Whether the line has a cell for each column."""
        is_short = len(line) <= csv.field_size_limit()
        return is_short and len(_cells(line, self.separator)) == len(self.names)

    def is_row_behind_hash(self, line: str) -> bool:
        """Whether a line that starts with # has sizes in their columns, as a row has."""
        if self.names[0] in ("m", "n", "k") or len(line) > csv.field_size_limit():
            return False
        cells = _cells(line, self.separator)
        sizes = [is_whole(cells[column]) for column in self._columns if column < len(cells)]
        return any(sizes) if self._is_numbered(line) else sum(sizes) == 3

    def _is_numbered(self, line: str) -> bool:
        """#1 is a name, unless its column holds numbers."""
        return self.names[0] not in _NUMBER_COLUMNS and bool(re.match(r"\s*#\d", line))

    def row_at(self, lines: list[str], start: int) -> list[str]:
        """The lines of one row, as a spreadsheet's quoted cell may hold line breaks. A line that is
        a row by itself is never part of another, since a quote may be a stray one."""
        if self.separator in ",;\t" and '"' in lines[start]:
            near = lines[start : start + _MOST_LINES_IN_ROW]
            rows = csv.reader(near, delimiter=self.separator, skipinitialspace=True, strict=True)
            with suppress(csv.Error):
                is_whole_row = len(next(rows)) == len(self.names)
                if is_whole_row and not any(map(self.fits, near[1 : rows.line_num])):
                    return near[: rows.line_num]
        return [lines[start]]

    def is_row(self, line: str) -> bool:
        """A rule, a section's title and the prose around a table are not."""
        if _RULE.fullmatch(line):
            return False
        filled = [cell for cell in _cells(line, self.separator) if cell]
        if self.separator == " ":
            return any(cell[0].isdigit() for cell in filled)
        return len(filled) > 1 or any(is_whole(cell) or cell[0] == "#" for cell in filled)

    def read(self, line: str, template: Problem) -> list[Problem]:
        if not (without_comment(line).strip() or self._is_numbered(line)):
            raise Unread("its # makes it a comment. If that is part of a name, quote the cell")
        cells = self._cells_before_comment(line)
        row = dict(zip(self.names, cells, strict=False))
        sizes = [row.get(name, "") for name in "mnk"]
        if self._is_footer(cells, sizes):
            self._subtotals = [0, 0, 0]
            if all(map(is_whole, sizes)):
                raise Unread("it is the total of the rows above")
            return []
        self._check_alignment(cells)
        for index, size in enumerate(map(whole, "MNK", sizes)):
            self._totals[index] += size
            self._subtotals[index] += size
        kind = _kind_of(row, template)
        return [sized(kind, sizes)] if kind else []

    def _cells_before_comment(self, line: str) -> list[str]:
        """A # may also be part of a name, so it is no comment where that would lose a column."""
        cells = _cells(line, self.separator)
        if "#" not in line:
            return cells
        before = _cells(without_comment(line), self.separator)
        needed = len(cells) if len(cells) == len(self.names) else max(self._columns) + 1
        return before if len(before) >= needed else cells

    def _is_footer(self, cells: list[str], sizes: list[str]) -> bool:
        """A layer may be called `sum` too, so the sizes must add up."""
        return any(map(_FOOTER.fullmatch, cells)) and any(
            all(
                not size or _FOOTER.fullmatch(size) or number_in(size) == total
                for size, total in zip(sizes, totals, strict=True)
            )
            for totals in (self._totals, self._subtotals)
        )

    def _check_alignment(self, cells: list[str]) -> None:
        """A separator inside a cell, as in 4,096, pushes the sizes out of their columns."""
        end = max(self._columns) + 1
        if any(cells[len(self.names) :]) and is_whole(cells[end]):
            raise ValueError(
                f"it has {len(cells)} cells, but the header has {len(self.names)}. Write numbers "
                f"with no separators, and quote a cell that holds {self.separator!r}"
            )
        for pair in pairwise(cells[: end + 1]):
            if re.fullmatch(r"[1-9]\d{0,2}[, ]0\d\d", number := self.separator.join(pair)):
                raise ValueError(f"{number!r} is two cells. Write numbers with no separators")


def _attention_of(row: dict[str, str], template: Problem) -> Problem:
    """Columns with the names of attention's options take their place."""
    cells = {name: row.get(name.replace("_", ""), "") for name in ATTENTION_FIELDS}
    given: dict[str, Any] = {}
    if causal := cells.pop("causal").lower():
        if causal not in _TRUTHS:
            raise ValueError(f"causal is {excerpt(causal)}, but it must be true or false")
        given["causal"] = _TRUTHS[causal]
    given |= {name: whole(name, cell) for name, cell in cells.items() if cell}
    check_count("heads", heads := given.get("heads", template.heads))
    if template.kv_heads == template.heads:
        given.setdefault("kv_heads", heads)
    return template._replace(**given)


def _weights_type(cell: str) -> str | None:
    """None is a wide type. AITER has others of torch's, which are no slip of the table's author."""
    other = Unread(f"q_dtype_w is {excerpt(cell)}, but only FP8 and int8 rows are read")
    try:
        name = short_name(cell)
    except ValueError as error:
        if re.match(r"torch\.(?!float8)", cell, re.IGNORECASE):
            raise other from error
        raise
    if DTYPES[name] in (*HALF_DTYPES, torch.float32):
        return None
    if DTYPES[name] not in (*FP8_DTYPES, torch.int8):
        raise other
    return name


def _kind_of(row: dict[str, str], template: Problem) -> Problem | None:
    """Reads AITER's other columns. None is a product that is not quantised."""
    if template.heads:
        template = _attention_of(row, template)
    if weights := row.get("qdtypew"):
        if not (name := _weights_type(weights)):
            return None
        template = template._replace(a=name, b=name)
    if row.get("b") and "a" not in row:  # Beside a column A, B describes an operand.
        template = template._replace(batch=whole("B", row["b"]))
    if block := row.get("wscaleblock", "").lower():
        if block not in _SCALE_BLOCKS:
            choices = ", ".join(_SCALE_BLOCKS)
            raise ValueError(f"w_scale_block is {excerpt(block)}, but it must be one of {choices}")
        return template._replace(scaling=_SCALE_BLOCKS[block])
    return template._replace(scaling=scaling_in(row.get("kernelname", "")) or template.scaling)
