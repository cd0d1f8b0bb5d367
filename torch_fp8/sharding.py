"""DTensor's sharding rules for the operators.

The package imports this as soon as a program has imported `torch.distributed.tensor`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from torch_fp8.formats import FP8_DTYPES
from torch_fp8.recipes import LAYOUTS, block_size

_ops = torch.ops.fp8
# The placements of the results, and of the arguments. A rule's None forbids it.
_Rule = tuple[list[Placement], list[Placement | None]]


def _follow(other: Any, covered: Any, dim: int, vector_dim: int = -1) -> Placement | None:
    """How to place a scale, or a tensor that broadcasts, when `covered` is sharded along `dim`,
    counted from the end. None if the shards would cut a block."""
    if other is None or other.shape.numel() == 1:
        return Replicate()
    if other.ndim == 1:
        return Shard(0) if dim == vector_dim else Replicate()
    if other.ndim < -dim or other.shape[dim] == 1:
        return Replicate()
    size, count, ranks = covered.shape[dim], other.shape[dim], covered.mesh.size()
    whole_blocks = size == block_size(size, count) * count and count % ranks == 0
    return Shard(other.ndim + dim) if count == size or whole_blocks else None


def _rules(tensors: Sequence[Any], *sharded: _Rule, results: int = 1) -> list[_Rule]:
    """Replication, and those of `sharded` that are allowed. `tensors` are the tensor arguments."""
    whole: _Rule = ([Replicate()] * results, [Replicate()] * len(tensors))
    return [
        (outputs, [place for place, x in zip(inputs, tensors, strict=True) if x is not None])
        for outputs, inputs in (whole, *sharded)
        if None not in inputs
    ]


@register_sharding(_ops.gemm.default)
def _gemm(
    a: Any,
    b: Any,
    scale_a: Any = None,
    scale_b: Any = None,
    bias: Any = None,
    out_dtype: torch.dtype | None = None,
    activation: str = "none",
    addend: Any = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    scale_out: Any = None,
    fast_accum: bool = False,
) -> list[_Rule]:
    ndim, whole = max(a.ndim, b.ndim), Replicate()

    def broadcast(x: Any, dim: int) -> Placement:
        return whole if x is None or x.ndim < -dim or x.shape[dim] == 1 else Shard(x.ndim + dim)

    rows = [Shard(a.ndim - 2), whole, _follow(scale_a, a, -2, -2), whole, whole]
    columns = [whole, Shard(b.ndim - 1), whole, _follow(scale_b, b, -1), broadcast(bias, -1)]
    rules: list[_Rule] = [
        ([Shard(ndim - 2)], [*rows, broadcast(addend, -2), whole]),
        ([Shard(ndim - 1)], [*columns, broadcast(addend, -1), whole]),
    ]
    for dim in range(-ndim, -2):
        batched = [broadcast(x, dim) for x in (a, b, scale_a, scale_b, None, addend, None)]
        if any(place.is_shard() for place in batched[:2]):
            rules.append(([Shard(ndim + dim)], list(batched)))
    if bias is None and addend is None and activation == "none" and out_dtype not in FP8_DTYPES:
        depth = [
            Shard(a.ndim - 1),
            Shard(b.ndim - 2),
            _follow(scale_a, a, -1, -2),
            _follow(scale_b, b, -2),
        ]
        rules.append(([Partial()], [*depth, whole, whole, whole]))
    return _rules((a, b, scale_a, scale_b, bias, addend, scale_out), *rules)


@register_sharding(_ops.grouped_gemm.default)
def _grouped_gemm(
    a: Any,
    b: Any,
    offsets: Any,
    scale_a: Any = None,
    scale_b: Any = None,
    bias: Any = None,
    out_dtype: torch.dtype | None = None,
    activation: str = "none",
    fast_accum: bool = False,
) -> list[_Rule]:
    whole = Replicate()
    rules: list[_Rule] = [
        ([Shard(1)], [whole, Shard(2), whole, whole, _follow(scale_b, b, -1), Shard(1)])
    ]
    if bias is None and activation == "none" and out_dtype not in FP8_DTYPES:
        scales = [_follow(scale_a, a, -1, -2), _follow(scale_b, b, -2)]
        rules.append(([Partial()], [Shard(1), Shard(1), whole, *scales, whole]))
    return _rules((a, b, offsets, scale_a, scale_b, bias), *rules)


@register_sharding(_ops.cast.default)
def _cast(
    x: Any, dtype: Any, scale: Any = None, saturate: bool = True, seed: Any = None
) -> list[_Rule]:
    """With a seed, shards would draw the same random bits as each other."""
    rules: list[_Rule] = [
        ([Shard(dim)], [Shard(dim), _follow(scale, x, dim - x.ndim), Replicate()])
        for dim in range(x.ndim if seed is None else 0)
    ]
    return _rules((x, scale, seed), *rules)


@register_sharding(_ops.quantize.default)
def _quantize(
    x: Any,
    dtype: Any,
    scaling: str = "row",
    pow2: bool = False,
    max_value: Any = None,
    seed: Any = None,
) -> list[_Rule]:
    """A shard holds whole blocks, so each scale is what one device would find."""
    layout = LAYOUTS[scaling]
    blocks = [*[1] * (x.ndim - 2), layout.block_rows, layout.block_k]
    shardable = x.ndim >= 2 and layout.block_rows is not None and seed is None
    rules: list[_Rule] = [
        ([Shard(dim), Shard(dim)], [Shard(dim), Replicate()])
        for dim, block in enumerate(blocks if shardable else ())
        if block == 1 or (block and x.shape[dim] % (block * x.mesh.size()) == 0)
    ]
    return _rules((x, seed), *rules, results=2)
