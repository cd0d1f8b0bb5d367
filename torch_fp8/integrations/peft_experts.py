"""LoRA on quantised experts, as a low-rank term beside each of their products.

peft would add the adapter to the weights for each call, which makes all of the experts wide and
keeps them so until the backward pass.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from peft.tuners.lora import layer as lora
from torch.nn import Module

from torch_fp8.nn.expert_layers import LowRank


def _plugin() -> Any:
    """It is imported only once transformers has loaded its own code for experts."""
    return sys.modules.get(f"{__package__}.experts")


def attach(model: Module) -> None:
    """For converted experts that have just become the model's own modules again."""
    if plugin := _plugin():
        plugin.attach(model)


def _term(wrapper: Any, adapter: str, is_transposed: bool) -> LowRank:
    """The product of peft's factors has the weight's own shape."""
    left, right, scaling = wrapper.get_delta_factors(adapter)
    return LowRank(left, right, scaling) if is_transposed else LowRank(right.mT, left.mT, scaling)


def _beside_the_weights(activate: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(activate)
    def wrapper(self: Any, active_adapters: list[str]) -> AbstractContextManager[None]:
        plugin, layer, name = _plugin(), self.get_base_layer(), self.parameter_name
        if not (plugin and plugin.takes_terms(layer, name)):
            return activate(self, active_adapters)
        own = (each for each in active_adapters if each in self.lora_A)
        return plugin.adding(layer, name, [_term(self, each, layer.is_transposed) for each in own])

    return wrapper


def register() -> None:
    """Earlier releases of peft give only the factors' product."""
    kind: Any = getattr(lora, "ParamWrapper", None)
    if hasattr(kind, "get_delta_factors") and hasattr(kind, "_activate_lora"):
        kind._activate_lora = _beside_the_weights(kind._activate_lora)
