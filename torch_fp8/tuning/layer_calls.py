"""The problems that layers look up, found by observing calls on small stand-ins for their weights.

The stand-ins have the CPU's FP8 type, and a template says which types it stands for.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from torch_fp8 import backend
from torch_fp8.checkpoints.schemes import STATIC, Scheme
from torch_fp8.formats import DTYPES, FOUR_BIT_DTYPES, FP8_DTYPES, half_like
from torch_fp8.nn import blocks, expert_layers, functional
from torch_fp8.nn.expert_layers import Gate
from torch_fp8.nn.functional import Frozen
from torch_fp8.nn.scaled_tensor import WIDE_DTYPES, ScaledTensor
from torch_fp8.recipes import RECIPES, WEIGHT_LAYOUTS
from torch_fp8.tuning.canonical import few, shrunk
from torch_fp8.tuning.operands import Operands, uneven_offsets
from torch_fp8.tuning.problem import Problem
from torch_fp8.tuning.steering import observe

_CPU = torch.device("cpu")
_BLOCK = 128


class Weight(NamedTuple):
    n: int
    k: int
    groups: int = 0
    scheme: Scheme | None = None  # Without one, it has the template's types and scaling.
    in_halves: bool = False  # The gate and up rows were quantised apart, and joined later.

    def small(self) -> "Weight":
        """A gated weight's halves each have as much left over."""
        return self._replace(
            n=shrunk(self.n, 2 * _BLOCK), k=shrunk(self.k, _BLOCK), groups=few(self.groups)
        )


def _loaded(weight: Weight, scheme: Scheme) -> Frozen:
    stack, parts = (weight.groups,) * bool(weight.groups), 1 + weight.in_halves
    part = ScaledTensor.from_float(
        torch.zeros(*stack, weight.n // parts, weight.k, device=_CPU), scheme.scaling
    )
    frozen = blocks.joined([part.frozen] * parts, WEIGHT_LAYOUTS[scheme.scaling])
    if scheme.inputs == STATIC:
        return frozen._replace(input_scaling="tensor", input_scale=torch.ones(1, device=_CPU))
    return frozen._replace(input_scaling=scheme.inputs)


def _described(weight: Weight, template: Problem) -> Frozen:
    kind = Problem(1, weight.n, weight.k, template.a, template.b, scaling=template.scaling)
    operands = Operands.make(kind._replace(groups=weight.groups), _CPU, "zeros")
    scale, outer = (x if x is None else x.mT for x in (operands.scale_b, operands.global_scale_b))
    inputs = None if operands.scale_a is None else RECIPES[template.scaling].input.name
    # `moe` also takes 16-bit weights, which have no scale.
    return Frozen(operands.b.mT, scale, inputs, None, outer)  # type: ignore[arg-type]


def _stand_in(weight: Weight, template: Problem) -> Frozen:
    return _loaded(weight, weight.scheme) if weight.scheme else _described(weight, template)


def _input(rows: int, weight: Weight, template: Problem) -> torch.Tensor:
    out = DTYPES[template.out]
    dtype = out if out in WIDE_DTYPES else half_like(out)
    return torch.zeros(rows, weight.k, dtype=dtype, device=_CPU)


def _observed(call: Callable[[], object], template: Problem) -> list[Problem]:
    def own(seen: str, given: str) -> str:
        return given if {DTYPES[seen], DTYPES[given]} <= set(FP8_DTYPES) else seen

    backend.require_kernels()
    return [
        each._replace(
            a=own(each.a, template.a), b=own(each.b, template.b), out=own(each.out, template.a)
        )
        for each in (explanation.problem for explanation in observe(call))
    ]


def _sized(kind: Problem, rows: int, weight: Weight) -> Problem:
    return kind._replace(m=rows, n=weight.n, k=weight.k, groups=weight.groups).check()


@functools.cache
def _alone(rows: int, weight: Weight, template: Problem) -> Problem:
    offsets = uneven_offsets(rows, weight.groups) if weight.groups else None
    x, frozen = _input(rows, weight, template), _stand_in(weight, template)
    (seen,) = _observed(lambda: functional.linear(x, frozen, None, offsets), template)
    return template._replace(a=seen.a, b=seen.b, scaling=seen.scaling)


def of_linear(rows: int, weight: Weight, template: Problem) -> Problem:
    """The product of a dense layer, or of one projection of experts that `moe` does not run."""
    kind = _alone(few(rows), weight.small(), template) if weight.scheme else template
    return _sized(kind, rows, weight)


def _moe_takes(template: Problem) -> bool:
    """It makes its products' inputs and outputs from wide tokens, so they cannot have any types."""
    a, b, out = (DTYPES[name] for name in (template.a, template.b, template.out))
    if out not in WIDE_DTYPES or a in FOUR_BIT_DTYPES:
        return False
    return a == half_like(out) if a.itemsize > 1 else b.itemsize == 1


@functools.cache
def _fused(
    tokens: int, top_k: int, up: Weight, down: Weight, gate: Gate, template: Problem
) -> list[Problem]:
    """Empty if `moe` would not run them."""
    first, second = _stand_in(up, template), _stand_in(down, template)
    if not expert_layers.can_fuse(first, second):
        return []
    x = _input(tokens, up, template)
    routing = x, x.new_zeros(tokens, top_k, dtype=torch.int32), x.new_ones(tokens, top_k)
    seen = _observed(
        lambda: expert_layers.fused(*routing, first, second, None, None, gate), template
    )
    return [each._replace(fast_accum=template.fast_accum) for each in seen]


def of_experts(
    tokens: int, top_k: int, up: Weight, down: Weight, gate: Gate, template: Problem
) -> list[Problem]:
    """Both products of a layer of experts whose gate `moe` has."""
    rows, pair = tokens * top_k, (up, down)
    # This also refuses a template that no grouped product can have, such as a list.
    apart = [of_linear(rows, weight, template) for weight in pair]
    if not (up.scheme or _moe_takes(template)):
        return apart
    small = down.small()._replace(n=up.small().k)
    small_up = up.small()._replace(n=small.k * (up.n // down.k))
    kinds = _fused(few(tokens), few(top_k), small_up, small, gate, template)
    return [_sized(kind, rows, weight) for kind, weight in zip(kinds, pair, strict=False)] or apart
