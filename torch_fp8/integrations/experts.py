"""An implementation of experts for transformers, for modules that keep their own weights."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module
from transformers.integrations import moe
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from torch_fp8.nn import expert_layers, experts, functional
from torch_fp8.nn.expert_layers import LowRank
from torch_fp8.nn.functional import Frozen
from torch_fp8.nn.scaled_tensor import ScaledTensor

NAME = "torch_fp8"


def _names(layer: Any) -> tuple[str, str]:
    return "gate_up_proj" if layer.has_gate else "up_proj", "down_proj"


def _frozen(weight: Tensor, transposed: bool) -> Frozen | None:
    if not isinstance(weight, ScaledTensor) or weight.requires_grad:
        return None
    return weight.frozen if weight.is_whole and weight.transposed == transposed else None


def _has_transformers_forward(layer: Any) -> bool:
    """That one passes its keywords on to the implementation, and another may not. accelerate's hook
    passes them to the method that it replaced."""
    method = layer._old_forward if hasattr(layer, "_hf_hook") else layer.forward
    return hasattr(method, "__code__") and method.__code__.co_filename == moe.__file__


def takes_terms(layer: Any, name: str) -> bool:
    """Whether `name` is one of the layer's weights, and `forward` will run both on their codes."""
    if not hasattr(layer, "fp8_gate") or layer.config._experts_implementation != NAME:
        return False
    if name not in _names(layer) or not _has_transformers_forward(layer):
        return False
    weights = [getattr(layer, each) for each in _names(layer)]
    return all(not x.is_meta and _frozen(x, layer.is_transposed) is not None for x in weights)


def _projection(
    weight: Any, bias: Tensor | None, scaling: str | None = None, terms: Sequence[LowRank] = ()
) -> expert_layers.Projection:
    """With `scaling`, the weight is wide and learns."""

    def project(rows: Tensor, offsets: Tensor) -> Tensor:
        rows = functional.as_rows(rows)
        if scaling is None:
            y = functional.linear(rows, weight, bias, offsets)
            return sum((term.of(rows, offsets) for term in terms), y)
        return functional.TrainedWeight.apply(rows, weight, bias, scaling, offsets)

    return project


def forward(
    layer: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    fp8_terms: Mapping[str, Sequence[LowRank]] | None = None,
) -> Tensor:
    """A config serves all of a model's experts, so those that are wide go back to transformers.

    Args:
        fp8_terms: what adapters add to the product with each weight, by the weight's name.
    """
    routing, terms = (hidden_states, top_k_index, top_k_weights), fp8_terms or {}
    if not all(takes_terms(layer, name) for name in terms):
        raise RuntimeError(
            f"a hook changed the weights of {type(layer).__name__}, so its adapter would be left "
            "out. Choose another implementation with set_experts_implementation."
        )
    if hasattr(layer, "fp8_gate"):
        names = _names(layer)
        weights = [getattr(layer, name) for name in names]
        biases = [getattr(layer, f"{name}_bias", None) for name in names]
        up, down = (_frozen(weight, layer.is_transposed) for weight in weights)
        scaling = layer.fp8_training
        if up is not None and down is not None:
            is_plain = layer.fp8_gate is not None and not any(terms.values())
            if is_plain and expert_layers.can_fuse(up, down, *biases, *routing):
                return expert_layers.fused(*routing, up, down, biases[0], biases[1], layer.fp8_gate)
            first, second = (
                _projection(frozen, bias, terms=terms.get(name, ()))
                for frozen, bias, name in zip((up, down), biases, names, strict=True)
            )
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
