"""Finds activation(gate) * up of quantised layers, and replaces it with `gated_gemm`."""

import operator
from typing import Any

import torch
from torch.fx import Node

from torch_fp8.devices import native_dtype
from torch_fp8.formats import HALF_DTYPES
from torch_fp8.fusion import activations, nodes, pair_operator
from torch_fp8.fusion.layers import Layer, hand_out, item, quantize_once
from torch_fp8.fusion.nodes import aten, is_call, value
from torch_fp8.recipes import BLOCK_128X128, EPILOGUE_LAYOUTS

_WEIGHT = ("weight", "scale", "bias")


def _has_ready_operand(layer: Layer) -> bool:
    """`gated_gemm` takes FP8 or 16 bits, and converts nothing."""
    x = layer.get("x")
    if not nodes.is_wide(x):
        return True
    is_weight_only = layer.get("input_scaling") is None and layer.get("input_scale") is None
    return is_weight_only and value(x).dtype in HALF_DTYPES


def _scales_join(layer: Layer) -> bool:
    """Whether two such scales, one above the other, cover two such weights."""
    scale, n = value(layer.get("scale")), value(layer.get("weight")).shape[0]
    return scale.dim() == 2 and (
        nodes.are_equal(scale.shape, (1, 1))
        or any(nodes.are_equal([scale.shape[0] * x], [n]) for x in (1, BLOCK_128X128.block_rows))
    )


def _apart(gate: Any, up: Any) -> list[Layer] | None:
    """Two layers, as Llama has."""
    first, second = Layer.of(nodes.source(gate)), Layer.of(nodes.source(up))
    if not first or not second or first == second or first.input_key != second.input_key:
        return None
    are_alike = all(nodes.are_alike(first.get(name), second.get(name)) for name in _WEIGHT)
    return [first, second] if are_alike and _scales_join(first) else None


def _joined(gate: Any, up: Any) -> list[Layer] | None:
    """The halves of one layer's result, as Phi-3 has."""
    if not (is_call(gate, operator.getitem) and is_call(up, operator.getitem)):
        return None
    split = gate.args[0]
    if (gate.args[1], *up.args) != (0, split, 1) or len(value(split)) != 2:
        return None
    if not is_call(split, aten.split.Tensor, aten.split_with_sizes.default):
        return None
    layer, dim = Layer.of(nodes.source(split.args[0])), nodes.arguments(split)["dim"]
    is_by_column = dim in (-1, value(gate).dim() - 1)
    return [layer] if layer and is_by_column and value(layer.get("scale")).dim() == 2 else None


def _sole_reader(product: Node) -> Layer | None:
    """The down projection, if the epilogue can quantise its input."""
    node = product
    while len(node.users) == 1 and nodes.source(node) is product:
        node = next(iter(node.users))
    layer = Layer.of(node)
    if not layer or not layer.quantizes or nodes.source(layer.get("x")) is not product:
        return None
    return layer if layer.get("input_scaling") in EPILOGUE_LAYOUTS else None


def _replace(product: Node, layers: list[Layer], activation: str, shaped: Node) -> None:
    first, down = layers[0], _sole_reader(product)
    a, scale_a = first.get("x"), first.get("input_scale")
    dtype = native_dtype(value(product).device) if down else value(product).dtype
    options = (activation, dtype, down.get("input_scaling") if down else None)
    weights = [layer.get(name) for layer in layers for name in _WEIGHT]
    if len(layers) == 2:
        results = nodes.add(product, pair_operator.OPERATOR, a, scale_a, *weights, *options)
    else:
        b, scale_b = (nodes.add(product, aten.permute.default, x, [1, 0]) for x in weights[:2])
        operands = (a, b, scale_a, scale_b, weights[2])
        results = nodes.add(product, torch.ops.fp8.gated_gemm.default, *operands, *options)
    if down:
        hand_out(results, [down], product)
    else:
        product.replace_all_uses_with(nodes.shaped_like(product, item(product, results, 0), shaped))


def fuse(product: Node) -> None:
    """Does nothing unless the node is such a product, and the only use of both layers."""
    for activated, up in nodes.either_way(product, aten.mul.Tensor):
        is_candidate = Layer.of(nodes.source(up)) or is_call(up, operator.getitem)
        if not is_candidate or not (found := activations.read(activated)):
            continue
        gate, activation = found
        if not (layers := _apart(gate, up) or _joined(gate, up)):
            continue
        if not all(nodes.are_equal(value(x).shape, value(product).shape) for x in (gate, up)):
            continue
        if not all(nodes.feeds_only(layer.node, [product]) for layer in layers):
            continue
        if layers[0].quantizes:
            quantize_once(sorted(layers))
        if _has_ready_operand(layers[0]):
            shaped = up if len(layers) == 2 else up.args[0].args[0]
            return _replace(product, layers, activation, shaped)
