"""What a layer of experts computes: one call of `moe` where that will do, and else its two
projections one by one, through which gradients pass."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_fp8 import ops, reference
from torch_fp8.formats import ceil_div, half_like
from torch_fp8.nn import functional
from torch_fp8.nn.functional import Frozen
from torch_fp8.nn.permutation import Permutation
from torch_fp8.routes import Routes

# Takes the sorted rows and the offsets.
Projection = Callable[[Tensor, Tensor], Tensor]


class Gate(NamedTuple):
    """What lies between the projections, as `moe` takes it."""

    activation: str
    limit: float | None = None
    up_offset: float = 0.0
    interleaved: bool = False


class LowRank(NamedTuple):
    """What an adapter adds to a projection: `scaling * rows @ first @ second` for each expert."""

    first: Tensor  # [experts, in, rank]
    second: Tensor  # [experts, rank, out]
    scaling: float

    def of(self, rows: Tensor, offsets: Tensor) -> Tensor:
        """The products take 16 bits, so fp32 is rounded to bf16."""
        half = half_like(rows.dtype)
        inner = ops.grouped_gemm(rows.to(half), self.first.to(half), offsets, out_dtype=torch.float)
        inner = (self.scaling * inner).to(half)
        return ops.grouped_gemm(inner, self.second.to(half), offsets, out_dtype=rows.dtype)


def between(layer: Any) -> Callable[[Tensor], Tensor]:
    """What Hugging Face's experts apply between their projections."""
    return layer._apply_gate if getattr(layer, "has_gate", True) else layer.act_fn


def _candidates(layer: Any) -> list[Gate]:
    if not getattr(layer, "has_gate", True):
        return [Gate(name) for name in reference.ACTIVATIONS]
    limits = [
        None,
        *(
            float(x)
            for name, x in vars(layer).items()
            if "limit" in name and isinstance(x, int | float) and x > 0
        ),
    ]
    return [
        Gate(*each)
        for each in itertools.product(reference.ACTIVATIONS, limits, (0.0, 1.0), (False, True))
    ]


def recognize_gate(layer: Any, width: int) -> Gate | None:
    """Finds a gate that gives the layer's own results, on values of every size."""
    has_gate = getattr(layer, "has_gate", True)
    shape = (ceil_div(1024, max(width, 1)), width * (1 + has_gate))
    generator = torch.Generator().manual_seed(0)
    normal, sizes = torch.randn(2, *shape, generator=generator, device="cpu", dtype=torch.float32)
    probe = normal * (4 * sizes).exp()
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            own = between(layer)(probe.clone())
    except (RuntimeError, TypeError):  # It needs other tensors, or another device.
        return None

    def matches(gate: Gate) -> bool:
        if has_gate:
            result = reference.gate(probe, *gate)
            linear = reference.gate(probe, "none", *gate[1:])
        else:
            result, linear = reference.ACTIVATIONS[gate.activation](probe), probe
        return own.shape == result.shape and bool(
            ((own - result).abs() <= 1e-5 * linear.abs()).all()
        )

    return next(filter(matches, _candidates(layer)), None)


def by_projections(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: int,
    up: Projection,
    gate: Callable[[Tensor], Tensor],
    down: Projection,
) -> Tensor:
    routes = Routes.of(ids, experts)
    permutation = Permutation(routes)
    rows = down(gate(up(permutation.gather(x), routes.offsets)), routes.offsets)
    return permutation.combine(rows, weights).to(x.dtype)


def can_fuse(up: Frozen, down: Frozen, *others: Tensor | None) -> bool:
    """`others` are the tensors that might want a gradient."""
    wants = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in others)
    return not wants and up.input_scaling == down.input_scaling


def fused(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: Frozen,
    down: Frozen,
    bias_up: Tensor | None,
    bias_down: Tensor | None,
    gate: Gate,
) -> Tensor:
    with functional.below_autograd():
        y = ops.moe(
            functional.as_rows(x),
            up.weight,
            down.weight,
            ids,
            weights,
            gate.activation,
            up.scale,
            down.scale,
            bias_up,
            bias_down,
            up.input_scaling,
            up.input_scale,
            down.input_scale,
            limit=gate.limit,
            up_offset=gate.up_offset,
            interleaved=gate.interleaved,
            global_scale_up=up.global_scale,
            global_scale_down=down.global_scale,
        )
    return y.to(x.dtype)
