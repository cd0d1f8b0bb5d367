"""Keeps the bare FP8 codes of converted layers from peft, which reads and writes weights.

peft has no hook for it, so two of its methods are wrapped. Both do nothing more unless they meet an
FP8 weight.
"""

import functools
from typing import Any

from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch.nn import Module, Parameter

from torch_fp8.nn import restoration
from torch_fp8.nn.linear import Linear
from torch_fp8.nn.scaled_tensor import WIDE_DTYPES, ScaledTensor

_inject_adapter = BaseTuner.inject_adapter
_get_base_layer = BaseTunerLayer.get_base_layer


def _is_frozen(layer: Module) -> bool:
    return isinstance(layer, Linear) and not layer.learns


def _only_calls_layers(config: Any) -> bool:
    """Plain LoRA reaches a weight only through `get_base_layer`."""
    return (
        config.peft_type == "LORA"
        and config.init_lora_weights in (True, False, "gaussian")
        and not (config.use_dora or config.modules_to_save or config.target_parameters)
    )


def _follow_casts(model: Module) -> None:
    """`prepare_model_for_kbit_training` casts the wide parameters one by one, unseen by layers."""
    dtypes = [each.dtype for each in model.parameters() if each.dtype in WIDE_DTYPES]
    for layer in model.modules():
        if isinstance(layer, Linear) and dtypes and layer.wide_dtype not in dtypes:
            layer.wide_dtype = dtypes[0]


def _widen_trained_copies(model: Module) -> None:
    """The copies of `modules_to_save` learn in full, and are saved with the adapter."""
    wrappers = (each for each in model.modules() if isinstance(each, ModulesToSaveWrapper))
    for layer in (layer for each in wrappers for layer in each.modules_to_save.modules()):
        for name, weight in list(layer.named_parameters(recurse=False)):
            if isinstance(weight, ScaledTensor):
                wide = weight.dequantize()
                layer._parameters[name] = Parameter(wide, weight.requires_grad)


@functools.wraps(_inject_adapter)
def inject_adapter(self: Any, model: Module, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    """Layers become the model's own again, so that it gets the adapter that the wide model gets."""
    _follow_casts(model)
    layers = restoration.converted_layers(model).values()
    others = [each for each in layers if not isinstance(each, Linear) or each.replaces_conv1d]
    if others or (
        any(map(_is_frozen, layers)) and not _only_calls_layers(self.peft_config[adapter_name])
    ):
        for layer in set(layers):
            if layer in others or _is_frozen(layer):
                restoration.become_original(layer)
    result = _inject_adapter(self, model, adapter_name, *args, **kwargs)
    _widen_trained_copies(model)
    return result


@functools.wraps(_get_base_layer)
def get_base_layer(self: Any) -> Module:
    """A merge into the stand-in's weight writes the layer's own codes and scales."""
    layer = _get_base_layer(self)
    return restoration.original(layer) if _is_frozen(layer) else layer


BaseTuner.inject_adapter = inject_adapter
BaseTunerLayer.get_base_layer = get_base_layer
