"""Finds an RMS or layer norm by its arithmetic, and replaces it with `norm_quantize`."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._prims_common import is_contiguous_or_false
from torch.fx import Node

from torch_fp8.devices import native_dtype
from torch_fp8.fusion import nodes
from torch_fp8.fusion.layers import Layer, hand_out, item
from torch_fp8.fusion.nodes import aten, either_way, is_call, value
from torch_fp8.recipes import NORM_LAYOUTS

_ADDS = (aten.add.Tensor, aten.add.Scalar)
_MUL, _POW = aten.mul.Tensor, aten.pow.Tensor_Scalar


class _Rows(NamedTuple):
    """What a norm divides by its root mean square."""

    x: Any
    kind: str  # rms for x itself, and layer for x less the mean of each row.


class _Norm(NamedTuple):
    rows: _Rows
    eps: float
    weight: Node | None
    bias: Node | None


def _exact(node: Any) -> Any:
    """Skips casts to fp32, which change no value."""
    while is_call(node, nodes.CAST) and value(node).dtype == torch.float32:
        if not nodes.is_wide(node.args[0]):
            break
        node = node.args[0]
    return node


def _reduced(node: Any, target: Any) -> Any:
    """The input of a reduction over each row, or None."""
    if not is_call(node, target):
        return None
    given = nodes.arguments(node)
    x, dims = node.args[0], list(given["dim"] or ())
    is_by_row = dims in ([-1], [value(x).dim() - 1]) and given["keepdim"]
    return _exact(x) if is_by_row and given.get("correction", 0) == 0 else None


def _moment(node: Any, index: int) -> Any:
    """The input of `var_mean`, if the node is its variance (0) or its mean (1)."""
    is_item = is_call(node, operator.getitem) and node.args[1] == index
    return _reduced(node.args[0], aten.var_mean.correction) if is_item else None


def _centered(node: Any) -> _Rows:
    node = _exact(node)
    if is_call(node, aten.sub.Tensor) and not node.kwargs:
        x, mean = map(_exact, node.args)
        if x in (_moment(mean, 1), _reduced(mean, aten.mean.dim)):
            return _Rows(x, "layer")
    return _Rows(node, "rms")


def _mean_square_of(node: Any) -> _Rows | None:
    if (x := _moment(node, 0)) is not None:
        return _Rows(x, "layer")
    squares = _reduced(node, aten.mean.dim)
    if is_call(squares, _POW) and squares.args[1] == 2:
        return _centered(squares.args[0])
    is_square = is_call(squares, _MUL) and _exact(squares.args[0]) is _exact(squares.args[1])
    return _centered(squares.args[0]) if is_square else None


def _under_root(node: Any) -> Iterator[tuple[Any, Any]]:
    """Each way to read the node as x / sqrt(y)."""
    for x, factor in either_way(node, _MUL):
        factor = nodes.source(factor) if is_call(factor, nodes.CAST) else factor
        if is_call(factor, aten.rsqrt.default) or (
            is_call(factor, _POW) and factor.args[1] == -0.5
        ):
            yield x, factor.args[0]
    if is_call(node, aten.div.Tensor) and is_call(node.args[1], aten.sqrt.default):
        yield node.args[0], node.args[1].args[0]


def _with_vector(node: Any, target: Any) -> Iterator[tuple[Any, Node | None]]:
    """Each way to read the node as rows and a vector that `target` applies to all of them."""
    for rest, other in either_way(node, target):
        if nodes.is_wide(other) and nodes.is_wide(rest):
            vector, size = value(other), value(node).shape[-1]
            if nodes.are_equal([vector.numel(), *vector.shape[-1:]], [size, size]):
                yield nodes.source(rest), other
    yield node, None


def _norms(node: Node) -> Iterator[_Norm]:
    for scaled, bias in _with_vector(node, aten.add.Tensor):
        for unit, weight in _with_vector(scaled, _MUL):
            for x, total in _under_root(unit):
                for mean_square, eps in either_way(total, *_ADDS):
                    rows = _centered(x)
                    is_eps = isinstance(eps, int | float) and 0 <= eps <= 1
                    if is_eps and rows == _mean_square_of(_exact(mean_square)):
                        yield _Norm(rows, float(eps), weight, bias)


def _summands(x: Node) -> tuple[Node, Node] | None:
    """The two tensors, if `norm_quantize` would give their sum as this node has it."""
    for first, second in either_way(x, aten.add.Tensor):
        if nodes.are_alike(x, first) and nodes.are_alike(x, second):
            return (first, second) if is_contiguous_or_false(value(x)) else None
    return None


def _vector(before: Node, node: Node) -> Node:
    node = _exact(node)
    return node if value(node).dim() == 1 else nodes.add(before, nodes.RESHAPE, node, [-1])


def fuse(layers: Sequence[Layer]) -> bool:
    """Fuses the norm whose result these layers, and nothing else, quantise. False if there is
    none."""
    first, scaling = layers[0].node, layers[0].get("input_scaling")
    result = nodes.source(layers[0].get("x"))
    norm = next(_norms(result), None) if scaling in NORM_LAYOUTS else None
    if norm is None or not nodes.feeds_only(result, [layer.node for layer in layers]):
        return False
    total, device = norm.rows.x, value(first).device
    sizes = [(each.numel(), *each.shape[-1:]) for each in (value(total), value(result))]
    if not nodes.is_wide(total) or not nodes.are_equal(*sizes):
        return False
    weight = norm.weight or nodes.add(
        first,
        aten.full.default,
        [nodes.width(first, total)],
        1.0,
        dtype=torch.float32,
        device=device,
    )
    x, residual = _summands(total) or (total, None)
    results = nodes.add(
        first,
        torch.ops.fp8.norm_quantize.default,
        *(x, _vector(first, weight), norm.eps, residual, scaling, native_dtype(device)),
        *(norm.bias and _vector(first, norm.bias), norm.rows.kind),
    )
    hand_out(results, layers, first)
    if residual is not None:
        new_residual = item(first, results, 2)
        total.replace_all_uses_with(new_residual, lambda user: user > new_residual)
    return True
