"""Turns the layers of `torch_fp8.nn` back into the modules that they replaced. Each keeps its FP8
values, in a `ScaledTensor`."""

import copy
import importlib
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_fp8.nn.conv import Conv
from torch_fp8.nn.experts import Experts, GroupedLinear
from torch_fp8.nn.gated_mlp import GatedMLP
from torch_fp8.nn.linear import Linear
from torch_fp8.nn.scaled_tensor import ScaledTensor

_MODULE_STATE = ("_parameters", "_buffers", "_modules")


def is_converted(layer: Module) -> bool:
    return isinstance(layer, Linear | Experts | Conv) and not isinstance(layer, GroupedLinear)


def converted_layers(model: Module) -> dict[str, Any]:
    """Those that stand for one of a model's own modules, by each of their names."""
    parts = {
        child
        for module in model.modules()
        if isinstance(module, Conv | GatedMLP)
        for child in module.children()
    }
    named = model.named_modules(remove_duplicate=False)
    return {name: layer for name, layer in named if is_converted(layer) and layer not in parts}


def own_tensors(layer: Any) -> dict[str, Tensor]:
    """A converted layer's parameters, as the module that it replaced names and shapes them."""
    tensors: dict[str, Tensor | None] = {}
    if isinstance(layer, Experts):
        parts: Any = layer.named_children()
        for name, part in parts:
            tensors[name] = part.scaled_weight(layer.source.is_transposed)
            tensors[f"{name}_bias"] = part.bias
    elif isinstance(layer, Conv):
        tensors = {"weight": layer.scaled_weight(), "bias": layer.bias}
    else:
        tensors = {"weight": layer.scaled_weight(layer.replaces_conv1d), "bias": layer.bias}
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def shallow_copy(module: Module) -> Module:
    """It shares the module's tensors, and setting one of them leaves the module alone."""
    other = copy.copy(module)
    vars(other).update({name: dict(vars(module)[name]) for name in _MODULE_STATE})
    return other


def _empty_original(layer: Any) -> Module:
    if isinstance(layer, Experts):
        return shallow_copy(layer.source)
    with torch.device("meta"):
        if isinstance(layer, Conv):
            names = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation")
            options = {name: getattr(layer, name) for name in (*names, "groups", "padding_mode")}
            return layer.replaces(**options, bias=False)
        if layer.replaces_conv1d:
            kind = importlib.import_module("transformers.pytorch_utils").Conv1D
            return kind(layer.out_features, layer.in_features)
        return torch.nn.Linear(layer.in_features, layer.out_features, bias=False)


def original(layer: Module) -> Module:
    """The module that a layer replaced, which shares its memory."""
    module = _empty_original(layer)
    for name, tensor in own_tensors(layer).items():
        if not isinstance(tensor, Parameter):
            tensor = Parameter(tensor.detach(), not isinstance(tensor, ScaledTensor))
        # Not setattr, which accelerate patches to drop the values while peft makes an adapter.
        module._parameters[name] = tensor
    return module.train(layer.training)


def become_original(layer: Module) -> None:
    """In place, so that whatever refers to the layer, and its hooks, stay right."""
    module = original(layer)
    hooks = {name: value for name, value in vars(layer).items() if "hook" in name}
    layer.__class__, layer.__dict__ = type(module), vars(module) | hooks


def restore(model: Module) -> None:
    shared: dict[Tensor, Any] = {}
    for layer in set(converted_layers(model).values()):
        key = next(layer.parameters())
        become_original(layer)
        if "weight" in layer._parameters:
            layer._parameters["weight"] = shared.setdefault(key, layer.weight)


def refuse_fused(model: Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, GatedMLP):
            raise ValueError(
                f"{name or 'the model'} is a GatedMLP, which stands for no one module of the "
                "model's own. Save or copy the state_dict instead."
            )
