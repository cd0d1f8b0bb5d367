"""Workloads: problems with the number of times that each runs."""

import io
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import torch

from torch_fp8 import files
from torch_fp8.formats import NAMES
from torch_fp8.nn import GatedMLP, Linear
from torch_fp8.nn.scaled_tensor import ScaledTensor
from torch_fp8.tuning import recording, shape_lists
from torch_fp8.tuning.canonical import few
from torch_fp8.tuning.problem import Problem
from torch_fp8.tuning.steering import observe

Workload = Counter[Problem]

MAX_FILE_BYTES = 64 << 20

# N and K of the layers of common open models.
GPU_MODELS = {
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
CPU_MODELS = {
    "Llama 3.2 1B": [(2048, 2048), (512, 2048), (8192, 2048), (2048, 8192)],
    "BERT base": [(768, 768), (3072, 768), (768, 3072)],
}
GPU_ROWS = (1, 16, 32, 64, 128, 256, 512, 1024, 4096)
CPU_ROWS = (1, 16, 128)

# About where a GPU turns from waiting for memory to waiting for arithmetic.
_OPERATIONS_PER_BYTE = 400


def usual(template: Problem, rows: Iterable[int], on_cpu: bool) -> Workload:
    models = CPU_MODELS if on_cpu else GPU_MODELS
    weights = [weight for model in models.values() for weight in model]
    return Counter(template._replace(m=m, n=n, k=k).check() for m in rows for n, k in weights)


def _input_of(layer: torch.nn.Module) -> tuple[int, torch.device] | None:
    """The width and the device of a quantised dense layer's input."""
    if isinstance(layer, GatedMLP):
        return len(layer.norm_weight), layer.norm_weight.device
    if type(layer) is Linear or (
        isinstance(layer, torch.nn.Linear) and isinstance(layer.weight, ScaledTensor)
    ):
        return layer.in_features, layer.weight.device
    return None


def of_model(model: torch.nn.Module, rows: Sequence[int], dtype: torch.dtype) -> Workload:
    """The forward products of a converted model's dense layers, for inputs of `dtype`."""
    workload = Workload()
    fused = {
        part for mlp in model.modules() if isinstance(mlp, GatedMLP) for part in mlp.children()
    }
    for name, layer in model.named_modules():
        if layer in fused or not (found := _input_of(layer)):
            continue
        width, device = found
        if device.type == "meta" and type(layer) is Linear:  # It is offloaded.
            a, b = (NAMES[each] for each in layer.operand_dtypes(dtype))
            kind = Problem(1, layer.out_features, width, a, b, NAMES[dtype], layer.scaling)
            workload.update(kind._replace(m=m) for m in rows)
            continue
        if device.type == "meta":
            raise ValueError(f"{name or 'the layer'} is on the meta device, where no kernel runs")
        seen = {
            count: observe(partial(layer, torch.zeros(count, width, dtype=dtype, device=device)))
            for count in set(map(few, rows))
        }
        workload.update(each.problem._replace(m=m) for m in rows for each in seen[few(m)])
    return workload


def costliest_first(workload: Workload) -> list[Problem]:
    def cost(problem: Problem) -> float:
        return workload[problem] * max(problem.nbytes, problem.operations / _OPERATIONS_PER_BYTE)

    return sorted(workload, key=cost, reverse=True)


def _read_file(path: Path, template: Problem) -> Workload:
    content = files.content_of(path, MAX_FILE_BYTES)
    # A log may hold any bytes, and so may a table's notes. Sizes are ASCII.
    lines = list(io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig", errors="replace"))
    first = next(filter(None, map(str.strip, lines)), "")
    if first.startswith("{") and not shape_lists.is_log(lines):
        return recording.thinned(recording.parse(path, content))
    return Counter(shape_lists.read(lines, template, path.name))


def read(argument: str, template: Problem) -> Workload:
    """`argument` is MxNxK, a recording or a list. `template` supplies what that leaves unsaid."""
    try:
        if match := shape_lists.SHAPE.fullmatch(argument.strip()):
            return Counter([shape_lists.sized(template, match.groups())])
        if not (path := files.user_path(argument)).exists():
            raise ValueError("it is neither MxNxK nor a file")
        if not (workload := _read_file(path, template)):
            raise ValueError(
                "it has no line MxNxK, no rows under a header of M, N and K, and no logged FP8 "
                "or int8 products, when read as UTF-8"
            )
    except files.FileError:
        raise
    except (OSError, ValueError) as error:
        raise ValueError(f"{argument}: {error}") from error
    return workload
