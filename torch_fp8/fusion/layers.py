"""The `fp8::linear` nodes of a graph, and how several come to share one quantised input."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torch_fp8.devices import native_dtype
from torch_fp8.formats import FP8_DTYPES
from torch_fp8.fusion import nodes
from torch_fp8.fusion.nodes import value

LINEAR = torch.ops.fp8.linear.default


class Layer(NamedTuple):
    """A node whose input is a matrix, as every layer's is when it is traced."""

    node: Node

    @classmethod
    def of(cls, node: Any) -> "Layer | None":
        """The fused operators give FP8, so layers with int8 or 4-bit weights are left alone."""
        if not nodes.is_call(node, LINEAR) or value(node).dim() != 2:
            return None
        return cls(node) if value(cls(node).get("weight")).dtype in FP8_DTYPES else None

    def get(self, name: str) -> Any:
        return nodes.arguments(self.node)[name]

    @property
    def quantizes(self) -> bool:
        """Whether it finds scales for its input."""
        return self.get("input_scale") is None and self.get("input_scaling") is not None

    @property
    def input_key(self) -> tuple[Any, ...]:
        """Equal for layers that multiply by the same operand."""
        steps = nodes.chain(self.get("x"))
        casts = tuple(value(each).dtype for each in steps if nodes.is_call(each, nodes.CAST))
        return steps[-1], casts, self.get("input_scaling"), self.get("input_scale")

    def take(self, data: Node, scale: Node) -> None:
        """Makes it read an input that is already quantised."""
        weight, out_dtype = (self.get("weight"), self.get("scale")), value(self.node).dtype
        self.node.args = (data, *weight, None, scale, self.get("bias"), out_dtype)
        self.node.kwargs = {}
        self.node.meta.pop("eager_input_vals", None)  # They were those of the wide input.


def item(before: Node, results: Node, index: int) -> Node:
    return nodes.add(before, operator.getitem, results, index)


def hand_out(results: Node, layers: Sequence[Layer], before: Node) -> None:
    """Gives the layers the data and the scale that an operator returns first."""
    data, scale = (nodes.as_rows(before, item(before, results, index)) for index in (0, 1))
    for layer in layers:
        layer.take(data, scale)


def quantize_once(layers: Sequence[Layer]) -> None:
    """`layers` are in the graph's order, and have one `input_key`."""
    first = layers[0]
    x, scaling = first.get("x"), first.get("input_scaling")
    dtype = native_dtype(value(x).device)
    results = nodes.add(first.node, torch.ops.fp8.quantize.default, x, dtype, scaling)
    hand_out(results, layers, first.node)
