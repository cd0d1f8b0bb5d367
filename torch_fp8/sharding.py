"""DTensor's sharding rules for the operators.

The package imports this as soon as a program has imported `torch.distributed.tensor`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._op_schema import OpSchema, OpStrategy, RuntimeSchemaInfo
from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy

from torch_fp8.formats import FP8_DTYPES
from torch_fp8.recipes import LAYOUTS, block_size

_ops = torch.ops.fp8
# The placements of the results, and of the arguments. A rule's None forbids it.
_Rule = tuple[list[Placement], list[Placement | None]]


def _register(operator: Any) -> Callable[[Callable[..., list[_Rule]]], None]:
    """Like torch's `register_sharding`, which would take a list of results for one result."""

    def register(rules_of: Callable[..., list[_Rule]]) -> None:
        def strategy(call: OpSchema) -> OpStrategy:
            rules = rules_of(
                *(
                    each.strategies[0].output_spec if isinstance(each, OpStrategy) else each
                    for each in call.args_schema
                )
            )
            results = len(rules[0][0])
            expanded = expand_to_full_mesh_op_strategy(
                call.get_mesh_from_args(),
                call,
                [[*outputs, *inputs] for outputs, inputs in rules],
                input_index=results,
            )
            if results == 1 and call.return_type_list_tensor_like():
                for choice in expanded.strategies:
                    choice.output_specs = (choice.output_spec,)
            return expanded

        DTensor._op_dispatcher.sharding_propagator.register_op_strategy(
            operator, strategy, RuntimeSchemaInfo(static_argnum=1)
        )

    return register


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


def _broadcast(x: Any, dim: int) -> Placement:
    is_whole = x is None or x.ndim < -dim or x.shape[dim] == 1
    return Replicate() if is_whole else Shard(x.ndim + dim)


def _by_rows(a: Any, b: Any, scale_a: Any, scale_b: Any) -> dict[int, list[Placement | None]]:
    """The placements of these four, for a result that is sharded along M or a batch dimension."""
    whole = Replicate()
    ways = {-2: [Shard(a.ndim - 2), whole, _follow(scale_a, a, -2, -2), whole]}
    for dim in range(-max(a.ndim, b.ndim), -2):
        if _broadcast(a, dim).is_shard() or _broadcast(b, dim).is_shard():
            ways[dim] = [_broadcast(x, dim) for x in (a, b, scale_a, scale_b)]
    return ways


@_register(_ops.gemm.default)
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
    rules: list[_Rule] = [
        ([Shard(ndim + dim)], [*operands, whole, _broadcast(addend, dim), whole])
        for dim, operands in _by_rows(a, b, scale_a, scale_b).items()
    ]
    columns = [whole, Shard(b.ndim - 1), whole, _follow(scale_b, b, -1), _broadcast(bias, -1)]
    rules.append(([Shard(ndim - 1)], [*columns, _broadcast(addend, -1), whole]))
    if bias is None and addend is None and activation == "none" and out_dtype not in FP8_DTYPES:
        depth = [
            Shard(a.ndim - 1),
            Shard(b.ndim - 2),
            _follow(scale_a, a, -1, -2),
            _follow(scale_b, b, -2),
        ]
        rules.append(([Partial()], [*depth, whole, whole, whole]))
    return _rules((a, b, scale_a, scale_b, bias, addend, scale_out), *rules)


@_register(_ops.gated_gemm.default)
def _gated_gemm(
    a: Any,
    b: Any,
    scale_a: Any = None,
    scale_b: Any = None,
    bias: Any = None,
    activation: str = "silu",
    out_dtype: torch.dtype | None = None,
    out_scaling: str | None = None,
    fast_accum: bool = False,
    offsets: Any = None,
) -> list[_Rule]:
    """Shards of b's columns would part each gate column from its up column, and the activation
    needs all of K."""
    ndim, results = max(a.ndim, b.ndim), 1 if out_scaling is None else 2
    if offsets is not None:
        return _rules((a, b, scale_a, scale_b, bias, offsets), results=results)
    rules: list[_Rule] = [
        ([Shard(ndim + dim)] * results, [*operands, Replicate()])
        for dim, operands in _by_rows(a, b, scale_a, scale_b).items()
    ]
    return _rules((a, b, scale_a, scale_b, bias), *rules, results=results)


@_register(_ops.grouped_gemm.default)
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
    if b.ndim == 2:  # The groups lie along K, so only M and N can be shared out.
        return _rules(
            (a, b, offsets, scale_a, scale_b, bias),
            ([Shard(1)], [Shard(0), whole, whole, _follow(scale_a, a, -2, -2), whole, whole]),
            ([Shard(2)], [whole, Shard(1), whole, whole, _follow(scale_b, b, -1), whole]),
        )
    rules: list[_Rule] = [
        ([Shard(1)], [whole, Shard(2), whole, whole, _follow(scale_b, b, -1), Shard(1)])
    ]
    if bias is None and activation == "none" and out_dtype not in FP8_DTYPES:
        scales = [_follow(scale_a, a, -1, -2), _follow(scale_b, b, -2)]
        rules.append(([Partial()], [Shard(1), Shard(1), whole, *scales, whole]))
    return _rules((a, b, offsets, scale_a, scale_b, bias), *rules)


@_register(_ops.cast.default)
def _cast(
    x: Any, dtype: Any, scale: Any = None, saturate: bool = True, seed: Any = None
) -> list[_Rule]:
    """With a seed, shards would draw the same random bits as each other."""
    rules: list[_Rule] = [
        ([Shard(dim)], [Shard(dim), _follow(scale, x, dim - x.ndim), Replicate()])
        for dim in range(x.ndim if seed is None else 0)
    ]
    return _rules((x, scale, seed), *rules)


@_register(_ops.quantize.default)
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


@_register(_ops.norm_quantize.default)
def _norm_quantize(
    x: Any,
    weight: Any,
    eps: float = 1e-6,
    residual: Any = None,
    scaling: str = "row",
    dtype: Any = None,
    bias: Any = None,
    norm: str = "rms",
) -> list[_Rule]:
    """A shard holds whole rows."""
    whole, results = Replicate(), 2 if residual is None else 3
    rules: list[_Rule] = [
        ([Shard(dim)] * results, [Shard(dim), whole, Shard(dim), whole])
        for dim in range(x.ndim - 1)
    ]
    return _rules((x, weight, residual, bias), *rules, results=results)
