"""Reads lists of problems: MxNxK lines, CSV tables, and TunableOp, AITER and hipBLASLt logs."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from torch_fp8.formats import DTYPES, FP8_DTYPES, short_name
from torch_fp8.tuning.problem import Problem

_TIMES = r"\s*[x*\N{MULTIPLICATION SIGN}]\s*"
SHAPE = re.compile(_TIMES.join([r"(-?\d+)"] * 3), re.IGNORECASE)

_TUNABLE_TYPE = r"(Float8_\w+?|BFloat16|Half|float)"
_TUNABLE = re.compile(
    rf"ScaledGemmTunableOp_{_TUNABLE_TYPE}_{_TUNABLE_TYPE}_{_TUNABLE_TYPE}_[TN]{{2}}\W+"
    r"([tn])[tn]_(\d+)_(\d+)_(\d+)(?:\w*?_rw_(\d))?",
    re.IGNORECASE,
)

_HIPBLASLT_FP8 = {
    "f8_r": "e4m3fn",
    "bf8_r": "e5m2",
    "f8_fnuz_r": "e4m3fnuz",
    "bf8_fnuz_r": "e5m2fnuz",
}
_HIPBLASLT_TYPES = {**_HIPBLASLT_FP8, "f16_r": "fp16", "bf16_r": "bf16", "f32_r": "fp32"}
# hipBLASLt's blocks are 32 elements with an e8m0 scale. Older logs name the modes.
_HIPBLASLT_SCALES = {"0": "tensor", "1": "tensor", "s": "tensor", "2": "row", "v": "row", "3": "mx"}


class _Header(NamedTuple):
    separator: str
    names: list[str]


def sized(template: Problem, sizes: Iterable[str]) -> Problem:
    m, n, k = sizes
    for name, text in (("M", m), ("N", n), ("K", k)):
        if not re.fullmatch(r"-?\d+(\.00?|(\.\d+)?[eE]\+?\d\d?)?", text) or float(text) % 1:
            raise ValueError(
                f"{name} is {text!r}, but it must be a whole number, with no separators"
            )
    return template._replace(m=int(float(m)), n=int(float(n)), k=int(float(k))).check()


def _tunable_op(line: str, template: Problem) -> Problem | None:
    """Its sizes are column-major, so they come as N, M, K, and its A is our b."""
    if "scaledgemmtunableop" not in line.lower():
        return None
    if not (match := _TUNABLE.search(line)):
        raise ValueError("it names a ScaledGemmTunableOp, but not three types and three sizes")
    *types, layout_b, n, m, k, rowwise = (group and group.lower() for group in match.groups())
    a, b, out = (short_name({"half": "fp16", "float": "fp32"}.get(name, name)) for name in types)
    scaling = "row" if rowwise == "1" else "tensor"
    return sized(
        template._replace(a=a, b=b, out=out, scaling=scaling, row_major_b=layout_b == "n"),
        (m, n, k),
    )


def _hipblaslt(line: str, template: Problem) -> Problem | None:
    """It is column-major, so its m is our N and its A our b."""
    words = re.findall(r"[^\s,;\"=]+", line.lower())
    flags = dict(pairwise(words))
    b, a = (flags.get(f"--{name}_type", "") for name in "ab")
    if a not in _HIPBLASLT_FP8 or b not in _HIPBLASLT_FP8:
        return None
    out, mode = flags.get("--d_type", "bf16_r"), max(flags.get(f"--scale{x}", "0") for x in "ab")
    if out not in _HIPBLASLT_TYPES:
        raise ValueError(f"--d_type is {out}, but it must be one of {', '.join(_HIPBLASLT_TYPES)}")
    if mode.startswith("--"):  # A bare flag means one scale.
        mode = "1"
    if mode not in _HIPBLASLT_SCALES:
        raise ValueError(f"the scale mode is {mode}, but it must be 0, 1, 2 or 3")
    kind = template._replace(
        a=_HIPBLASLT_FP8[a],
        b=_HIPBLASLT_FP8[b],
        out=_HIPBLASLT_TYPES[out],
        scaling=_HIPBLASLT_SCALES[mode],
        batch=int(flags.get("--batch_count", 1)),
        row_major_b=flags.get("--transa") == "n",
    )
    return sized(kind, (flags.get(flag, "") for flag in ("-n", "-m", "-k")))


def _cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _header(line: str) -> _Header | None:
    for separator in ",;\t| ":
        names = [re.sub(r"[ _-]", "", cell.lower()) for cell in _cells(line, separator)]
        if {"m", "n", "k"} <= set(names):
            if any(names.count(name) > 1 for name in "mnk"):
                raise ValueError("the header names one of M, N and K twice")
            return _Header(separator, names)
    return None


def _table_row(line: str, header: _Header, template: Problem) -> Problem | None:
    """AITER's tables add the weights' type, and name the kernels that take block scales."""
    row = dict(zip(header.names, _cells(line, header.separator), strict=False))
    if any(cell.lower().rstrip(":") in ("total", "sum") for cell in row.values()):
        return None  # A spreadsheet's footer.
    if weights := row.get("qdtypew"):
        name = short_name(weights)
        if DTYPES[name] not in FP8_DTYPES:
            return None
        template = template._replace(a=name, b=name)
    if "blockscale" in row.get("kernelname", "").lower():
        template = template._replace(scaling="block")
    return sized(template, (row.get(name, "") for name in "mnk"))


def read(lines: Iterable[str], template: Problem) -> Iterator[Problem]:
    """`template` supplies what a line leaves unsaid. Titles, other log output and products that
    are not FP8 are passed over."""
    header = None
    for number, line in enumerate(lines, 1):
        line = line.rstrip("\r\n")
        # A spreadsheet's #REF! or #N/A is a bad cell, not a comment.
        if re.match(r"\s*#(?![A-Z][A-Z/0]+[!?]|N/A)", line) or not line.strip(' \t,;|"'):
            continue
        problem = None
        try:
            if "tunableop" in line.lower():
                problem = _tunable_op(line, template)
            elif "hipblaslt-bench" in line.lower():
                problem = _hipblaslt(line, template)
            elif match := SHAPE.fullmatch(line.strip(' \t,;"')):
                problem = sized(template, match.groups())
            elif found := _header(line):
                header = found
            elif header:
                problem = _table_row(line, header, template)
            elif re.fullmatch(r'[-\d\sx,;|"]+', line, re.IGNORECASE) and re.search(
                r'\d[\s"]*[x,;|\t]', line
            ):
                raise ValueError(
                    f"{line.strip()[:60]!r} is not MxNxK, and no header names M, N and K"
                )
        except (ValueError, OverflowError, csv.Error) as error:
            raise ValueError(f"line {number}: {error}") from error
        if problem:
            yield problem
