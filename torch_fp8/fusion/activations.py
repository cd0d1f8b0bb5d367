"""Recognises an activation by its values, because each release of torch and each library of models
spells it in its own way."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._python_dispatch import _disable_current_modes

from torch_fp8.fusion import nodes
from torch_fp8.fusion.nodes import aten
from torch_fp8.reference import ACTIVATIONS

# None of these has a threshold, as a clamp has, that could lie between the values that are tried.
_POINTWISE = (
    *(aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor, aten.neg.default),
    *(aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.pow.Tensor_Scalar),
    *(aten.exp.default, aten.erf.default, aten.tanh.default, aten.sigmoid.default),
    *(aten.relu.default, aten.silu.default, aten.gelu.default, nodes.CAST),
)
_MOST_STEPS = 24


def _steps(result: Node) -> tuple[Node, list[Node]] | None:
    """The one tensor that a short pointwise expression reads, and its nodes in order."""
    steps: set[Node] = set()
    inputs, left = set(), [result]
    while left and len(steps) <= _MOST_STEPS:
        node = left.pop()
        if not (nodes.is_call(node, *_POINTWISE) and nodes.is_wide(node)):
            inputs.add(node)
        elif node not in steps:
            steps.add(node)
            left += node.all_input_nodes
    return (inputs.pop(), sorted(steps)) if len(inputs) == 1 and steps and not left else None


def _evaluate(start: Node, steps: list[Any], x: Tensor) -> Tensor:
    values = {start: x}
    for step in steps:
        args: Any = torch.fx.node.map_arg(step.args, values.__getitem__)
        values[step] = args[0] if step.target is nodes.CAST else step.target(*args, **step.kwargs)
    return values[steps[-1]]


def read(result: Any) -> tuple[Node, str] | None:
    """The input and the name of the activation that gives this node, if `gated_gemm` has it."""
    found = _steps(result) if isinstance(result, Node) else None
    if found is None or not nodes.is_wide(found[0]):
        return None
    with _disable_current_modes():
        sizes = torch.logspace(-4, 38, 4096, dtype=torch.float64, device="cpu")
        x = torch.cat([-sizes, sizes])
        y = _evaluate(*found, x)
        for name, activation in ACTIVATIONS.items():
            if ((y - activation(x)).abs() <= 1e-7 * x.abs()).all():
                return found[0], name
    return None
