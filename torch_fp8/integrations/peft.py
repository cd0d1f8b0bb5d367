"""Keeps the bare FP8 codes of converted layers from peft, which reads and writes weights.

peft has no hook for it, so some of its methods are wrapped. They do nothing more unless they meet
an FP8 weight.
"""

import functools
from collections.abc import Iterator
from typing import Any

from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from peft.utils.constants import EMBEDDING_LAYER_NAMES
from torch.nn import Module, Parameter

from torch_fp8.integrations import peft_experts
from torch_fp8.integrations.peft_merging import innermost, make_reversible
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


def _saved_whole(model: Module) -> Iterator[Module]:
    """peft saves these with the adapter: the copies of `modules_to_save`, and an adapted head."""
    for name, module in model.named_modules():
        if isinstance(module, ModulesToSaveWrapper):
            yield from module.modules_to_save.modules()
        elif isinstance(module, BaseTunerLayer) and name.split(".")[-1] in EMBEDDING_LAYER_NAMES:
            yield innermost(module)


def _widen(layer: Module) -> None:
    if _is_frozen(layer):
        restoration.become_original(layer)
    for name, weight in list(layer.named_parameters(recurse=False)):
        if isinstance(weight, ScaledTensor):
            layer._parameters[name] = Parameter(weight.dequantize(), weight.requires_grad)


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
        peft_experts.attach(model)
    result = _inject_adapter(self, model, adapter_name, *args, **kwargs)
    for layer in list(_saved_whole(model)):
        _widen(layer)
    return result


@functools.wraps(_get_base_layer)
def get_base_layer(self: Any) -> Module:
    """A converted layer has a stand-in, whose weight shows the values of its codes."""
    layer = _get_base_layer(self)
    return restoration.original(layer) if _is_frozen(layer) else layer


def _on_subclass(kind: Any, **keywords: Any) -> None:
    super(BaseTunerLayer, kind).__init_subclass__(**keywords)
    make_reversible(kind)


make_reversible(BaseTunerLayer)
peft_experts.register()
BaseTunerLayer.__init_subclass__ = classmethod(_on_subclass)
BaseTuner.inject_adapter = inject_adapter
BaseTunerLayer.get_base_layer = get_base_layer
