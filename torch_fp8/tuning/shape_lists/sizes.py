"""Sizes as people and spreadsheets write them."""

import re
from collections.abc import Iterable

from torch_fp8.tuning.problem import Problem

TIMES = r"\s*[xX*\N{MULTIPLICATION SIGN}]\s*"
SHAPE = re.compile(TIMES.join([r"(-?\d+)"] * 3))
# M=1, N=2, K=3 or -m 1 -n 2 -k 3, in any order.
NAMED_SIZES = re.compile(r"\b(?:[mnk]\W{1,40}\d+\W+){2}[mnk]\W{1,40}\d", re.IGNORECASE)

# A spreadsheet's #REF! or #N/A is a bad cell, not a comment.
_COMMENT = re.compile(r"#(?![A-Z][A-Z/0]+[!?]|N/A)")
# 4.000 is left out, because in much of the world it is four thousand.
_NUMBER = re.compile(r"-?\d{1,30}(\.00?|(\.\d+)?[eE]\+?\d\d?)?")
# A spreadsheet's thousands. 4,000 is left out, because in much of the world it is four.
_GROUPED = re.compile(
    r"(?!\d+,000$)[1-9]\d{0,2}([,\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]\d{3}){1,3}"
)


class Unread(ValueError):
    """A line that may hold a problem, but whose loss is no reason to refuse the rest."""


def without_comment(line: str) -> str:
    return _COMMENT.split(line, maxsplit=1)[0]


def excerpt(text: str) -> str:
    return repr(text.strip()[:60])


def number_in(text: str) -> int | None:
    if _GROUPED.fullmatch(text):
        return int(re.sub(r"\D", "", text))
    return int(float(text)) if _NUMBER.fullmatch(text) and float(text).is_integer() else None


def is_whole(text: str) -> bool:
    return number_in(text) is not None


def whole(name: str, text: str) -> int:
    if (number := number_in(text)) is None:
        raise ValueError(
            f"{name} is {excerpt(text)}, but it must be a whole number, with no separators"
        )
    return number


def sized(template: Problem, sizes: Iterable[str]) -> Problem:
    m, n, k = map(whole, "MNK", sizes)
    return template._replace(m=m, n=n, k=k).check()
