"""Plugins for transformers, diffusers and peft. Each is imported when its library is."""

import importlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from torch.nn import Module

from torch_fp8.nn.linear import Linear
from torch_fp8.nn.restoration import converted_layers
from torch_fp8.nn.scaled_tensor import ScaledTensor
from torch_fp8.nn.state import before_loading

# The class of each library's models, and the module that it is in.
_MODELS = {
    "transformers": ("transformers.modeling_utils", "PreTrainedModel"),
    "diffusers": ("diffusers.models.modeling_utils", "ModelMixin"),
}


def __getattr__(name: str) -> Any:
    if name not in _MODELS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


def _hosted(model: Module) -> Iterator[tuple[Any, Module]]:
    """Each module that has a `save_pretrained`, with the plugin for its library."""
    for library, (place, name) in _MODELS.items():
        kind = getattr(sys.modules.get(place), name, ())
        for module in (each for each in model.modules() if isinstance(each, kind)):
            try:
                yield __getattr__(library), module
            except ImportError as error:
                warnings.warn(
                    f"save_pretrained will not write FP8 weights that reload, because torch_fp8 "
                    f"does not support this version of {library}: {error}",
                    stacklevel=4,
                )


def _has_its_own_state(model: Module) -> bool:
    """Layers that only learn in FP8 are saved as wide ones are, even from shards."""
    return not any(isinstance(each, ScaledTensor) for each in model.parameters()) and all(
        isinstance(layer, Linear) and layer.learns and not layer.replaces_conv1d
        for layer in converted_layers(model).values()
    )


def _loading_hooks(model: Module) -> list[int]:
    hooks = model._load_state_dict_pre_hooks
    return [key for key, each in hooks.items() if getattr(each, "hook", None) is before_loading]


def attach(model: Module, scaling: str = "row", weight_only: bool = False) -> None:
    """Makes `save_pretrained` write what reloads, `load_state_dict` take what it wrote, and
    experts run on `moe`."""
    if experts := sys.modules.get(f"{__name__}.experts"):
        experts.attach(model)
    if not _loading_hooks(model):
        model.register_load_state_dict_pre_hook(before_loading)
    for plugin, module in _hosted(model):
        if getattr(module, "hf_quantizer", None) is None and not _has_its_own_state(module):
            plugin.Fp8Quantizer(plugin.Fp8Config(scaling, weight_only)).attach(module)


def detach(model: Module) -> None:
    if experts := sys.modules.get(f"{__name__}.experts"):
        experts.detach(model)
    for module in model.modules():
        for key in _loading_hooks(module):
            del module._load_state_dict_pre_hooks[key]
    for plugin, module in _hosted(model):
        if isinstance(quantizer := getattr(module, "hf_quantizer", None), plugin.Fp8Quantizer):
            quantizer.remove_quantization_config(module)
