"""Swaps a model's layers for FP8 ones."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn import Module

from torch_fp8 import integrations
from torch_fp8.nn import (
    conv,
    experts,
    pairing,
    quantization,
    readers,
    report,
    restoration,
    selection,
)
from torch_fp8.nn.experts import Experts, GroupedLinear
from torch_fp8.nn.linear import Linear, check_options, has_replaced, is_conv1d
from torch_fp8.nn.quantization import Model
from torch_fp8.nn.scaled_tensor import ScaledTensor, check_flags
from torch_fp8.recipes import CODE_DTYPES


def _frozen_layer(layer: Any) -> Module | None:
    """The form that `torch_fp8.nn` has of a layer with `ScaledTensor` weights. It shares them."""
    if type(layer) in conv.KINDS and getattr(layer.weight, "taps", None):
        return conv.KINDS[type(layer)](layer, layer.weight.scaling, layer.weight.weight_only)
    is_experts = experts.is_experts(layer)
    if not is_experts and not selection.is_linear(layer):
        return None
    parts: dict[str, Any] = {}
    for name, transposed in selection.matrices_of(layer).items():
        weight = getattr(layer, name, None)
        if not isinstance(weight, ScaledTensor) or weight.transposed != transposed:
            return None
        if weight.scaling in CODE_DTYPES:
            return None
        kind, bias = (GroupedLinear, f"{name}_bias") if is_experts else (Linear, "bias")
        part = kind.from_quantized(weight.frozen, getattr(layer, bias, None), weight.scaling)
        part.wide_dtype, part.replaces_conv1d = weight.dtype, is_conv1d(layer)
        parts[name] = part.train(layer.training)
    return Experts(layer, parts) if is_experts else parts["weight"]


def _replace(model: Module, replacements: dict[Module, Module]) -> Any:
    """Returns the model, or what replaces it."""
    if model in replacements:
        return replacements[model]
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in replacements:
            model.set_submodule(name, replacements[module])
    # torch's encoder has a path that reads its layers' weights instead of calling them.
    for module in model.modules():
        if isinstance(module, torch.nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, torch.nn.TransformerEncoder):
            module.use_nested_tensor = False
    return model


def _is_patched(layer: Module) -> bool:
    """Whether its `forward` was replaced, other than by accelerate."""
    return has_replaced(layer, "forward") and not hasattr(layer, "_hf_hook")


def _must_stay(model: Module) -> set[Module]:
    """Layers that are patched, that other code reads, that accelerate moves, or that an adapter
    wraps."""
    return {*readers.read_by_others(model), *filter(_is_patched, model.modules())} | {
        inner
        for module in model.modules()
        if hasattr(module, "_hf_hook") or hasattr(module, "adapter_layer_names")
        for inner in module.modules()
    }


def _tie(layers: list[Any]) -> None:
    first, *others = (getattr(each, "linear", each) for each in layers)
    for other in others:
        other.weight = first.weight
        if not first.learns:
            other.weight_scale = first.weight_scale


def _frozen_layers(model: Module, layers: Iterable[Module]) -> dict[Module, Module]:
    sharers = defaultdict(list)
    for layer in layers:
        sharers[id(next(layer.parameters(recurse=False), layer))].append(layer)
    staying = _must_stay(model)
    replacements: dict[Module, Module] = {}
    for group in sharers.values():
        new: list[Any] = [_frozen_layer(layer) for layer in group]
        if staying.isdisjoint(group) and None not in new:
            _tie(new)
            replacements.update(zip(group, new, strict=True))
    return replacements


def freeze_layers(model: Model) -> Model:
    """Replaces each layer whose weights are `ScaledTensor`s, unless it must stay."""
    return _replace(model, _frozen_layers(model, model.modules()))


def _owners(model: Module, weights: Iterable[selection.Weight]) -> list[Module]:
    return list(dict.fromkeys(layer for weight in weights for layer, _ in weight.owners(model)))


def _rebuilt(
    name: str, layers: list[Any], scaling: str, weight_only: bool, training: bool
) -> dict[Module, Module]:
    """For convolutions, and layers that learn."""
    new: list[Any] = [
        conv.KINDS.get(type(layer), Linear.from_float)(layer, scaling, weight_only, training)
        for layer in layers
    ]
    if not training:
        quantization.refuse_nan(name, new[0].linear.weight_scale)
    _tie(new)
    return dict(zip(layers, new, strict=True))


def _without_obstacles(
    model: Module, plan: selection.Plan, scaling: str, training: bool
) -> Iterator[selection.Weight]:
    """The plan gets the reason for each convolution that is left out."""
    for weight in plan.weights:
        layers = (layer for layer in _owners(model, [weight]) if type(layer) in conv.KINDS)
        obstacles = (conv.obstacle(layer, scaling, training) for layer in layers)
        if reason := next(filter(None, obstacles), None):
            plan.reasons.update(dict.fromkeys(weight.names, reason))
        else:
            yield weight


def convert(
    model: Model,
    scaling: str = "row",
    weight_only: bool = False,
    training: bool = False,
    skip: selection.Skip = None,
    convolutions: bool = False,
    verbose: bool = True,
) -> Model:
    """Replaces linear layers and Hugging Face's experts in place, and returns the model.

    A layer whose weight other code reads, and experts that `nn.Experts` cannot stand for, keep
    their module and get `ScaledTensor`s. A failure leaves the model as it was.

    The model's `load_state_dict` also takes the state of a copy in which other linear layers or
    convolutions were converted, and quantises or widens those.

    Args:
        scaling, weight_only, training: as for `nn.Linear`. Experts that learn keep their module.
        skip: glob patterns of module names to leave alone. By default, the output head. A layer
            whose weight is tied to one that is not converted is also left, so that they stay tied.
        convolutions: also replace torch's `Conv1d`, `Conv2d` and `Conv3d`, where that pays.
        verbose: print what was done, and why any large weight stays wide.
    """
    check_options(scaling, weight_only, training)
    check_flags(convolutions=convolutions, verbose=verbose)
    before, plan = report.memory_of(model), selection.plan(model, skip, convolutions)
    staying = _must_stay(model)
    swapped, rebuilt, learning = [], [], []
    chosen = list(_without_obstacles(model, plan, scaling, training))
    for weight in quantization.still_wide(model, chosen):
        layers = _owners(model, [weight])
        is_stack = bool(experts.stacks_of(layers[0]))
        is_convolution = type(layers[0]) in conv.KINDS
        # A layer that learns has a wide weight, but keeps it as [out, in].
        keeps_weight = training and type(layers[0]) is torch.nn.Linear
        reason = None
        if is_stack and training and experts.is_experts(layers[0]):
            learning.append(layers)
        elif is_stack and training:
            reason = "this kind of experts does not train in FP8"
        elif not (is_stack or is_convolution or all(map(selection.is_linear, layers))):
            reason = "a subclass of Linear, which only quantize_model takes"
        elif not training and not is_convolution:
            swapped.append(weight)
        elif any(map(_is_patched, layers)):
            reason = "its forward was replaced"
        elif keeps_weight or staying.isdisjoint(layers):
            rebuilt.append((weight.names[0], layers))
        else:
            reason = "the model's own code reads it"
        if reason:
            plan.reasons.update(dict.fromkeys(weight.names, reason))

    replacements: dict[Module, Module] = {}
    for name, layers in rebuilt:
        replacements |= _rebuilt(name, layers, scaling, weight_only, training)
    is_layer = selection.is_linear(model) or experts.is_experts(model)
    if swapped and is_layer and not _is_patched(model):
        kind: Any = Experts if experts.is_experts(model) else Linear
        return kind.from_float(model, scaling, weight_only)  # The caller keeps the wide layer.
    staged = quantization.stage(model, swapped, scaling, weight_only, verbose)
    # A caller that holds one of the replaced layers keeps it wide.
    _replace(
        model,
        {
            layer: restoration.shallow_copy(layer)
            for layer in _owners(model, swapped)
            if layer not in staying and (selection.is_linear(layer) or experts.is_experts(layer))
        },
    )
    quantization.swap(model, staged)
    pairing.pair_weights(model)
    converted = _replace(model, replacements | _frozen_layers(model, _owners(model, swapped)))
    for layers in learning:
        for layer in layers:
            vars(layer)["fp8_training"] = scaling
    integrations.attach(converted, scaling, weight_only)
    if verbose and converted is model:
        count = len(swapped) + len(rebuilt) + len(learning)
        report.show(model, count, plan.reasons, before, training)
    return converted
