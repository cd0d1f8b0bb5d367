"""A problem with `taps`, as a 1-D convolution. Its kernel does the same work for a window of any
shape. The tensors keep a product's shapes, but a has a row for each pixel, of one tap's columns."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torch_fp8.tuning.problem import Problem


def _window(problem: Problem) -> dict[str, int]:
    """With a stride of 1, one tap would be a plain product."""
    return {"stride": 2 if problem.taps == 1 else 1, "padding": (problem.taps - 1) // 2}


def pixels(problem: Problem) -> int:
    window = _window(problem)
    return (problem.m - 1) * window["stride"] + problem.taps - 2 * window["padding"]


def by_pixel(a: Tensor) -> Tensor:
    """Each matrix of a batch is a group, and a pixel has the channels of all groups."""
    return a.transpose(0, -2).contiguous().transpose(0, -2)


def call(
    conv: Callable[..., Tensor], problem: Problem, a: Tensor, b: Tensor, **keywords: Any
) -> Tensor:
    """Takes `gemm`'s keywords, and gives a result of its shape. The groups share a scale of a."""
    groups, window = problem.batch, {name: [each] for name, each in _window(problem).items()}
    x = a.transpose(0, -2).flatten(1).t()
    weight = b.mT.reshape(groups * problem.n, problem.taps, -1).mT
    if (scale_b := keywords.pop("scale_b", None)) is not None:
        keywords["scale_weight"] = scale_b.flatten()
    if "bias" in keywords:
        keywords["bias"] = keywords["bias"].repeat(groups)
    if "addend" in keywords:
        keywords["addend"] = keywords["addend"].repeat(1, groups).t()
    y = conv(x, weight, keywords.pop("scale_a", None), groups=groups, **window, **keywords).t()
    return y.unflatten(1, (groups, -1)).transpose(0, 1) if groups > 1 else y
