"""An implementation of experts for transformers, for modules that keep their own weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.nn import Module
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from torch_fp8.nn import expert_layers, experts, functional
from torch_fp8.nn.expert_layers import LowRank
from torch_fp8.nn.functional import Frozen
from torch_fp8.nn.linear import has_replaced
from torch_fp8.nn.scaled_tensor import ScaledTensor

NAME = "torch_fp8"
_TERMS = "fp8_terms"  # By the weight's name, those that the layer's next call is to add.


def _names(layer: Any) -> tuple[str, str]:
    return "gate_up_proj" if layer.has_gate else "up_proj", "down_proj"


def _frozen(weight: Tensor, transposed: bool) -> Frozen | None:
    if not isinstance(weight, ScaledTensor) or weight.requires_grad:
        return None
    return weight.frozen if weight.is_whole and weight.transposed == transposed else None


def takes_terms(layer: Any, name: str) -> bool:
    """Whether `name` is one of the layer's weights, and `forward` will run both on their codes."""
    if not hasattr(layer, "fp8_gate") or layer.config._experts_implementation != NAME:
        return False
    # Dynamo takes every method for a replaced one, so the cheaper question comes first.
    is_patched = "forward" in vars(layer) and has_replaced(layer, "forward")
    if name not in _names(layer) or (is_patched and not hasattr(layer, "_hf_hook")):
        return False
    weights = [getattr(layer, each) for each in _names(layer)]
    return all(not x.is_meta and _frozen(x, layer.is_transposed) is not None for x in weights)


@contextmanager
def adding(layer: Any, name: str, terms: Sequence[LowRank]) -> Iterator[None]:
    """The layer's call within this adds the terms to its product with that weight."""
    pending = vars(layer).setdefault(_TERMS, {})
    pending[name] = terms
    try:
        yield
    finally:
        is_left = vars(layer).pop(_TERMS, None) is pending
    if is_left:
        raise RuntimeError(
            f"{type(layer).__name__} did not run on torch_fp8's experts, so the adapter on {name} "
            "was left out. Choose another implementation with set_experts_implementation."
        )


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
    layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """A config serves all of a model's experts, so those that are wide go back to transformers."""
    routing = (hidden_states, top_k_index, top_k_weights)
    if hasattr(layer, "fp8_gate"):
        names = _names(layer)
        weights = [getattr(layer, name) for name in names]
        biases = [getattr(layer, f"{name}_bias", None) for name in names]
        up, down = (_frozen(weight, layer.is_transposed) for weight in weights)
        scaling = layer.fp8_training
        if up is not None and down is not None:
            terms = vars(layer).pop(_TERMS) if hasattr(layer, _TERMS) else {}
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
