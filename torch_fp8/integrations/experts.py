"""An implementation of experts for transformers, for modules that keep their own weights."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from torch_fp8.nn import expert_layers, experts, functional
from torch_fp8.nn.functional import Frozen
from torch_fp8.nn.scaled_tensor import ScaledTensor

NAME = "torch_fp8"


def _frozen(weight: Tensor, transposed: bool) -> Frozen | None:
    if not isinstance(weight, ScaledTensor) or weight.requires_grad:
        return None
    return weight.frozen if weight.is_whole and weight.transposed == transposed else None


def _projection(
    weight: Any, bias: Tensor | None, scaling: str | None = None
) -> expert_layers.Projection:
    """With `scaling`, the weight is wide and learns."""

    def project(rows: Tensor, offsets: Tensor) -> Tensor:
        rows = functional.as_rows(rows)
        if scaling is None:
            return functional.linear(rows, weight, bias, offsets)
        return functional.TrainedWeight.apply(rows, weight, bias, scaling, offsets)

    return project


def forward(
    layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """A config serves all of a model's experts, so those that are wide go back to transformers."""
    routing = (hidden_states, top_k_index, top_k_weights)
    if hasattr(layer, "fp8_gate"):
        names = ("gate_up_proj" if layer.has_gate else "up_proj", "down_proj")
        weights = [getattr(layer, name) for name in names]
        biases = [getattr(layer, f"{name}_bias", None) for name in names]
        up, down = (_frozen(weight, layer.is_transposed) for weight in weights)
        scaling = layer.fp8_training
        if up is not None and down is not None:
            if layer.fp8_gate is not None and expert_layers.can_fuse(up, down, *biases, *routing):
                return expert_layers.fused(*routing, up, down, biases[0], biases[1], layer.fp8_gate)
            first, second = _projection(up, biases[0]), _projection(down, biases[1])
        elif scaling and not any(isinstance(weight, ScaledTensor) for weight in weights):
            first, second = (
                _projection(w.mT if layer.is_transposed else w, bias, scaling)
                for w, bias in zip(weights, biases, strict=True)
            )
        else:
            return _usual(layer, *routing)
        between = expert_layers.between(layer)
        return expert_layers.by_projections(*routing, len(weights[1]), first, between, second)
    return _usual(layer, *routing)


def _layers(model: Module) -> Iterator[Any]:
    return (
        each for each in model.modules() if experts.is_experts(each) and hasattr(each, "config")
    )


def attach(model: Module) -> None:
    """Takes the experts that are quantised, or that `convert` has marked to learn in FP8."""
    for layer in _layers(model):
        scaling = vars(layer).get("fp8_training")
        if scaling or isinstance(layer.down_proj, ScaledTensor):
            width = experts.weights_of(layer)["down_proj"].shape[-1]
            layer.fp8_gate, layer.fp8_training = expert_layers.recognize_gate(layer, width), scaling
            if layer.config._experts_implementation != NAME:
                layer.fp8_replaced = layer.config._experts_implementation
                layer.config._experts_implementation_internal = NAME


def detach(model: Module) -> None:
    for layer in _layers(model):
        if hasattr(layer, "fp8_replaced") and layer.config._experts_implementation == NAME:
            layer.config._experts_implementation_internal = layer.fp8_replaced
        for name in ("fp8_gate", "fp8_training", "fp8_replaced"):
            vars(layer).pop(name, None)


# Earlier releases of transformers have no choice by size.
_usual = ALL_EXPERTS_FUNCTIONS.get("auto", ALL_EXPERTS_FUNCTIONS["grouped_mm"])
ALL_EXPERTS_FUNCTIONS.register(NAME, forward)
