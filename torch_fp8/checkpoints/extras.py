"""What a checkpoint holds beside its weights: scales for the KV cache, and a bound on inputs."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from torch_fp8.checkpoints.hugging_face import Names
from torch_fp8.checkpoints.tensors import Lazy
from torch_fp8.nn import selection
from torch_fp8.nn.linear import Linear
from torch_fp8.nn.scaled_tensor import ScaledTensor

# Each exporter's name for a scale of the attention layer, such as k_proj.output_scale.
_CACHE_SCALE = re.compile(
    r"(.+?)\.(?:([qkv])_proj\.(?:output|[qkv])_scale|(q|k|v|kv|prob)_(?:output_)?scale)"
)


class CacheScales(NamedTuple):
    """For an `Fp8Cache`, and for a saved copy's server."""

    scheme: dict[str, Any]
    scales: dict[str, Tensor]  # By compressed-tensors' names.


def take_cache_scales(names: Names, state: dict[str, Lazy]) -> dict[str, Tensor]:
    scales = {}
    for key in list(state):
        if _CACHE_SCALE.fullmatch(key) and not names.targets(key):
            match: Any = _CACHE_SCALE.fullmatch(names.renamed(key)[0]) or _CACHE_SCALE.fullmatch(
                key
            )
            scale = state.pop(key).read()
            scales[f"{match[1]}.{match[2] or match[3]}_scale"] = scale.reshape(scale.shape or 1)
    return scales


@dataclass(frozen=True)
class InputBound:
    """FBGEMM's `activation_scale_ub`, as a hook. Inputs saturate there."""

    bound: float

    def __call__(self, layer: Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*(x.clamp(-self.bound, self.bound) for x in arguments[:1]), *arguments[1:])


def bound_inputs(model: Module, bound: float) -> None:
    for layer in model.modules():
        weights = [getattr(layer, name, None) for name in selection.matrices_of(layer)]
        if isinstance(layer, Linear) or any(isinstance(each, ScaledTensor) for each in weights):
            layer.register_forward_pre_hook(InputBound(bound))


def refuse_bound(model: Module) -> None:
    for layer in model.modules():
        if any(isinstance(hook, InputBound) for hook in layer._forward_pre_hooks.values()):
            raise ValueError(
                "the model has FBGEMM's activation_scale_ub, which the saved format cannot hold. "
                "To do without it, set it to null in config.json and load the model again."
            )
