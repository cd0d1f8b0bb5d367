"""LoRA on quantised experts, as a low-rank term beside each of their products.

peft would add the adapter to the weights for each call, which makes all of the experts wide and
keeps them so until the backward pass.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from peft.tuners.lora import layer as lora
from torch import Tensor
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


def _beside_the_weights(forward: Callable[..., Any]) -> Callable[..., Any]:
    """The terms are an argument of the call and no state of the layer, so threads can share it."""

    @functools.wraps(forward)
    def wrapper(self: Any, x: Tensor, *arguments: Any, **keywords: Any) -> Any:
        plugin, layer, name = _plugin(), self.get_base_layer(), self.parameter_name
        is_mixed = keywords.get("adapter_names") is not None  # peft has the error for that.
        is_active = not (self.disable_adapters or self.merged or is_mixed)
        if not (is_active and plugin and plugin.takes_terms(layer, name)):
            return forward(self, x, *arguments, **keywords)
        keywords.pop("adapter_names", None)
        active = (each for each in self.active_adapters if each in self.lora_A)
        own = [_term(self, each, layer.is_transposed) for each in active]
        terms = keywords.pop("fp8_terms", {})  # Each weight has a wrapper, and they nest.
        terms = terms | {name: [*terms.get(name, ()), *own]}
        return self.base_layer(x, *arguments, **keywords, fp8_terms=terms)

    return wrapper


def register() -> None:
    """Earlier releases of peft give only the factors' product."""
    kind: Any = getattr(lora, "ParamWrapper", None)
    if hasattr(kind, "get_delta_factors"):
        kind.forward = _beside_the_weights(kind.forward)
