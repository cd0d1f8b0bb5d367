"""The lines that PyTorch's TunableOp and hipBLASLt log. Both are column-major, so their m is our N
and their A is our b.

These are read: TunableOp's ScaledGemmTunableOp lines, and hipblaslt-bench lines with an FP8 or int8
operand, whose scale modes 3 and 1001 are mx.
"""

import re
from collections import defaultdict
from itertools import pairwise

from torch_fp8.formats import short_name
from torch_fp8.tuning.problem import Problem
from torch_fp8.tuning.shape_lists.sizes import Unread, excerpt, sized, whole

_COMMAND = r"hipblaslt-bench(?=[\s,;\"]+[-\\])"
LOGGED = re.compile(rf"tunableop_|{_COMMAND}", re.IGNORECASE)
# What is left of a call whose start another process's output has cut off.
FRAGMENT = re.compile(
    r"\b(?:b?f8(?:_fnuz)?|i8)_r\b|\b[tn]{2}_\d+_\d+_\d+_ld\w{1,60}_rw_", re.IGNORECASE
)

_TUNABLE_TYPE = r"(float8_[a-z\d]+|bfloat16|half|float|unknown)"
_TUNABLE = re.compile(
    rf"{_TUNABLE_TYPE}_{_TUNABLE_TYPE}_{_TUNABLE_TYPE}_[tn]{{2}}\W+"
    r"([tn])[tn]_(\d+)_(\d+)_(\d+)(?:\w*?_rw_(\d))?"
)

# Products of two of these are not quantised, so they are no loss.
_HIPBLASLT_WIDE = {"f16_r", "bf16_r", "f32_r", "xf32_r", "f64_r"}
_HIPBLASLT_TYPES = {
    "f8_fnuz_r": "e4m3fnuz",
    "bf8_fnuz_r": "e5m2fnuz",
    "i8_r": "int8",
    "f16_r": "fp16",
    "bf16_r": "bf16",
    "f32_r": "fp32",
    "i32_r": "int32",
}
# From the coarsest. Blocks are 32 elements with an e8m0 scale, which mode 1001 stores swizzled.
# Older logs name the modes.
_HIPBLASLT_SCALES = {
    **dict.fromkeys(["0", "1", "s"], "tensor"),
    **dict.fromkeys(["2", "v"], "row"),
    **dict.fromkeys(["3", "1001"], "mx"),
}


def _tunable_op(signature: str, starts_line: bool, template: Problem) -> list[Problem]:
    if not (match := _TUNABLE.match(signature)):
        fault = ValueError if starts_line else Unread
        raise fault("it names a ScaledGemmTunableOp, but not three types and three sizes")
    *types, layout_b, n, m, k, rowwise = match.groups()
    if "unknown" in types:
        raise Unread("TunableOp calls one of its types unknown, as it does those of 4 bits")
    a, b, out = (short_name({"half": "fp16", "float": "fp32"}.get(name, name)) for name in types)
    scaling = "row" if rowwise == "1" else "tensor"
    kind = template._replace(a=a, b=b, out=out, scaling=scaling, row_major_b=layout_b == "n")
    return [sized(kind, (m, n, k))]


def _hipblaslt_types(template: Problem) -> dict[str, str]:
    """The logger writes f8_r and bf8_r for FNUZ too, so they mean the card's own encoding."""
    if template.b.endswith("fnuz"):
        return {"f8_r": "e4m3fnuz", "bf8_r": "e5m2fnuz", **_HIPBLASLT_TYPES}
    return {"f8_r": "e4m3fn", "bf8_r": "e5m2", **_HIPBLASLT_TYPES}


def _hipblaslt_scaling(flags: dict[str, str]) -> str:
    given = (flags.get(f"--scale{operand}", "0") for operand in "ab")
    modes = ["1" if mode.startswith("-") else mode for mode in given]  # A bare flag is one scale.
    for mode in modes:
        if mode not in _HIPBLASLT_SCALES:
            raise ValueError(
                f"the scale mode is {excerpt(mode)}, but it must be 0, 1, 2, 3 or 1001"
            )
    return _HIPBLASLT_SCALES[max(modes, key=list(_HIPBLASLT_SCALES).index)]


def _hipblaslt_sizes(pairs: list[tuple[str, str]], kind: Problem) -> list[Problem]:
    """A grouped product repeats -m, -n and -k for each group."""
    values = defaultdict(list)
    for flag, value in pairs:
        values[flag].append(value)
    m, n, k = values["-n"], values["-m"], values["-k"]
    if not len(m) == len(n) == len(k) > 0:
        raise ValueError("a hipblaslt-bench command needs -m, -n and -k, as many of each")
    if len(m) > 1 and len(set(n)) == len(set(k)) == kind.batch == 1:
        rows = sum(whole("M", size) for size in m)
        return [sized(kind._replace(groups=len(m)), (str(rows), n[0], k[0]))]
    return [sized(kind, sizes) for sizes in zip(m, n, k, strict=True)]


def _hipblaslt(command: str, template: Problem) -> list[Problem]:
    pairs = list(pairwise(re.findall(r"[^\s,;\"'=\\]+", command)))
    flags: dict[str, str] = dict(pairs)
    types = _hipblaslt_types(template)
    precision = flags.get("--precision") or flags.get("-r") or ""
    b, a = (flags.get(f"--{operand}_type", precision) for operand in "ab")
    if not (a.endswith("_r") and b.endswith("_r")):
        raise Unread("its hipblaslt-bench command lacks --a_type or --b_type")
    if {a, b} <= _HIPBLASLT_WIDE:
        return []
    out = flags.get("--d_type", precision or "bf16_r")
    for flag, name in (("--a_type", b), ("--b_type", a), ("--d_type", out)):
        if name not in types:
            fault = ValueError if flag == "--d_type" else Unread
            raise fault(f"{flag} is {excerpt(name)}, but it must be one of {', '.join(types)}")
    kind = template._replace(
        a=types[a],
        b=types[b],
        out=types[out],
        scaling=_hipblaslt_scaling(flags),
        batch=whole("--batch_count", flags.get("--batch_count", "1")),
        row_major_b=flags.get("--transa") == "n",
    )
    try:
        Problem(1, 1, 1, kind.a, kind.b, kind.out, kind.scaling).check()
    except ValueError as error:  # hipBLASLt has products that we lack, such as those to int8.
        raise Unread(error) from error
    return _hipblaslt_sizes(pairs, kind)


def calls(line: str) -> list[str]:
    """Processes that share a log can put several calls on one line."""
    before, *rest = re.split(f"(?={_COMMAND}|scaledgemmtunableop_)", line.lower())
    return [before + rest[0], *rest[1:]] if rest else []


def read(call: str, template: Problem) -> list[Problem]:
    """The FP8 and int8 products in one of `calls`."""
    before, found, signature = call.partition("scaledgemmtunableop_")
    if found:
        return _tunable_op(signature, not before.strip(' \t"'), template)
    return _hipblaslt(call.partition("hipblaslt-bench")[2], template)
