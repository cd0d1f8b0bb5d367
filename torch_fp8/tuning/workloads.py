"""Lists of problems: from shapes, from files and from converted models."""

import csv
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from torch_fp8.devices import native_dtype
from torch_fp8.formats import NAMES
from torch_fp8.nn import Linear
from torch_fp8.tuning.problem import Problem

MAX_FILE_BYTES = 64 << 20

# N and K of the layers of common open models.
MODEL_WEIGHTS = {
    "Llama 3 8B": [
        (6144, 4096),
        (4096, 4096),
        (28672, 4096),
        (4096, 14336),
        (14336, 4096),
        (1024, 4096),
    ],
    "Llama 3 70B": [(10240, 8192), (8192, 8192), (28672, 8192), (8192, 28672)],
    "Qwen2.5 7B": [(4608, 3584), (3584, 3584), (18944, 3584), (3584, 18944)],
    "DeepSeek-V3": [(2112, 7168), (7168, 2048), (24576, 1536), (7168, 16384), (4096, 7168)],
}
USUAL_ROWS = (1, 16, 32, 64, 128, 256, 512, 1024, 4096)

_SHAPE = re.compile(
    r"(-?\d+)\s*[x*\N{MULTIPLICATION SIGN}]\s*(-?\d+)\s*[x*\N{MULTIPLICATION SIGN}]\s*(-?\d+)",
    re.IGNORECASE,
)


def usual_problems(template: Problem) -> list[Problem]:
    weights = [weight for model in MODEL_WEIGHTS.values() for weight in model]
    return [template._replace(m=m, n=n, k=k) for n, k in weights for m in USUAL_ROWS]


def of_model(model: torch.nn.Module, rows: Iterable[int], dtype: torch.dtype) -> list[Problem]:
    """The forward products of a converted model, for inputs of `dtype` with each number of rows."""
    layers = [layer for layer in model.modules() if isinstance(layer, Linear)]
    problems = []
    for m in rows:
        for layer in layers:
            native = native_dtype(layer.weight.device)
            half = dtype if dtype.itemsize == 2 else torch.bfloat16
            a, b = (
                half if layer.weight_only else native,
                native if layer.learns else layer.weight.dtype,
            )
            problems.append(
                Problem(
                    m,
                    layer.out_features,
                    layer.in_features,
                    NAMES[a],
                    NAMES[b],
                    NAMES[dtype],
                    layer.scaling,
                )
            )
    return list(dict.fromkeys(problems))


def _sized(template: Problem, sizes: Iterable[str]) -> Problem:
    m, n, k = sizes
    for name, text in (("M", m), ("N", n), ("K", k)):
        if not re.fullmatch(r"-?\d+(\.00?|(\.\d+)?[eE]\+?\d\d?)?", text) or float(text) % 1:
            raise ValueError(
                f"{name} is {text!r}, but it must be a whole number, with no separators"
            )
    return template._replace(m=int(float(m)), n=int(float(n)), k=int(float(k))).check()


def _read_lines(lines: Iterable[str], template: Problem) -> Iterator[Problem]:
    """Each line is MxNxK, or a row of a table whose header has the columns M, N and K."""
    header: tuple[str, list[int]] | None = None
    for number, line in enumerate(lines, 1):
        line = line.rstrip("\r\n")
        # A spreadsheet's #REF! or #N/A is a bad cell, not a comment.
        if re.match(r"\s*#(?![A-Z][A-Z/0]+[!?]|N/A)", line) or not line.strip(' \t,;|"'):
            continue
        try:
            if found := _find_header(line):
                header = found
            elif match := _SHAPE.fullmatch(line.strip(' \t,;"')):
                yield _sized(template, match.groups())
            elif header:
                cells = _cells(line, header[0])
                yield _sized(template, (cells[i] if i < len(cells) else "" for i in header[1]))
            elif re.match(r'[\s"]*-?\d+\s*([x,;\t"]|$)', line, re.IGNORECASE):
                raise ValueError(
                    f"{line.strip()[:60]!r} is not MxNxK, and no header names M, N and K"
                )
        except (ValueError, OverflowError, csv.Error) as error:
            raise ValueError(f"line {number}: {error}") from error


def _cells(line: str, separator: str) -> list[str]:
    return [
        cell.strip()
        for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    ]


def _find_header(line: str) -> tuple[str, list[int]] | None:
    for separator in ",;\t| ":
        names = [cell.lower() for cell in _cells(line, separator)]
        if {"m", "n", "k"} <= set(names):
            if any(names.count(name) > 1 for name in "mnk"):
                raise ValueError("the header names one of M, N and K twice")
            return separator, [names.index(name) for name in "mnk"]
    return None


def read(argument: str, template: Problem) -> list[Problem]:
    """`argument` is MxNxK or a file. `template` supplies all but the sizes."""
    try:
        if match := _SHAPE.fullmatch(argument.strip()):
            return [_sized(template, match.groups())]
        path = Path(argument)
        if not path.exists():
            raise ValueError("it is neither MxNxK nor a file")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
        with path.open(encoding="utf-8-sig") as file:
            problems = list(_read_lines(file, template))
        if not problems:
            raise ValueError("it has no line MxNxK, and no rows under a header of M, N and K")
    except UnicodeDecodeError as error:
        raise ValueError(f"{argument}: it is not UTF-8 text") from error
    except (OSError, ValueError) as error:
        raise ValueError(f"{argument}: {error}") from error
    return problems
