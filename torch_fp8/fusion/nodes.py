"""Reads and adds nodes of an Inductor graph, whose sizes may be symbolic."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from torch_fp8.nn.scaled_tensor import WIDE_DTYPES

aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default
RESHAPE = aten.reshape.default
_RESHAPES = (RESHAPE, aten.view.default, aten._unsafe_view.default)
_COPIES = (aten.clone.default, aten.alias.default)


def value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, Node) else node


def is_call(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target in targets


def is_wide(node: Any) -> bool:
    return isinstance(value(node), Tensor) and value(node).dtype in WIDE_DTYPES


def are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two shapes are the same for every input, which adds no guard."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(statically_known_true(x == y) for x, y in pairs)


def are_alike(first: Any, second: Any) -> bool:
    """Whether two arguments are both None, or tensors of one shape and type."""
    x, y = value(first), value(second)
    if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
        return x is None and y is None
    return x.dtype == y.dtype and are_equal(x.shape, y.shape)


def arguments(node: Any) -> dict[str, Any]:
    """An operator's arguments by name, with their defaults."""
    given = {each.name: each.default_value for each in node.target._schema.arguments}
    return given | dict(zip(given, node.args, strict=False)) | node.kwargs


def either_way(node: Any, *targets: Any) -> Iterator[tuple[Any, Any]]:
    """The operands of a commutative operator in both orders, if the node is one."""
    if is_call(node, *targets) and len(node.args) == 2 and not node.kwargs:
        yield from (node.args, node.args[::-1])


def chain(node: Any) -> list[Any]:
    """The node, and those before it that have the same rows, up to a cast between wide types."""
    if is_call(node, CAST, *_COPIES, *_RESHAPES) and is_wide(node) and is_wide(node.args[0]):
        if are_equal(value(node).shape[-1:], value(node.args[0]).shape[-1:]):
            return [node, *chain(node.args[0])]
    return [node]


def source(node: Any) -> Any:
    return chain(node)[-1]


def feeds_only(node: Node, sinks: Sequence[Node]) -> bool:
    """Whether the node's values are dead once `sinks` no longer read them."""
    last, seen, left = max(sinks), set(sinks), [node]
    while left:
        for user in left.pop().users.keys() - seen:
            if user > last:
                return False
            seen.add(user)
            left += [user] * (user.target is not aten.sym_size.int)
    return True


def add(before: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    with V.fake_mode:
        node.meta["val"] = target(*map_arg(args, value), **kwargs)
    return node


def width(before: Node, node: Node) -> Node | int:
    """A tensor's last size, as an argument."""
    size = value(node).shape[-1]
    return size if isinstance(size, int) else add(before, aten.sym_size.int, node, value(node).dim() - 1)


def as_rows(before: Node, node: Node) -> Node:
    if value(node).dim() == 2:
        return node
    return add(before, RESHAPE, node, [-1, width(before, node)])


def shaped_like(before: Node, rows: Node, other: Node) -> Node:
    """Gives a matrix the leading sizes of `other`, which has as many rows."""
    for node in chain(other):
        if is_call(node, *_RESHAPES):
            sizes: Any = node.args[1]
            return add(before, RESHAPE, rows, [*sizes[:-1], width(before, rows)])
    return rows
