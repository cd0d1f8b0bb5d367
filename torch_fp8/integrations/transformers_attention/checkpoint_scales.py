"""Finds the layer of the cache that each of a checkpoint's KV scales is for."""

from collections import defaultdict

from torch import Tensor
from torch.nn import Module

_WAY_OUT = "To do without the checkpoint's KV scales, pass checkpoint_scales=False."
# Scales of queries and probabilities are of no use, as neither is quantised.
_COVERS = {"k_scale": "k", "v_scale": "v", "kv_scale": "kv"}


def _layer_index(modules: dict[str, Module], name: str) -> int:
    """Some exporters put the scales on a child of the attention layer."""
    place = name
    while place := place.rpartition(".")[0]:
        if (index := getattr(modules.get(place), "layer_idx", None)) is not None:
            return index
    raise ValueError(f"{name} belongs to no attention layer of the model. {_WAY_OUT}")


def scales_by_layer(model: Module) -> dict[int, dict[str, Tensor]]:
    """Each layer's "k" and "v", as fp32 [1 or heads, 1, 1]."""
    owner = next((each for each in model.modules() if "_cache_scales" in vars(each)), None)
    if owner is None:
        return {}
    scheme, scales = vars(owner)["_cache_scales"]
    if (scheme.get("type"), scheme.get("num_bits")) != ("float", 8) or scheme.get("dynamic"):
        return {}  # They are not the static scales of an FP8 cache.
    modules = dict(owner.named_modules())
    layers: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for name, scale in scales.items():
        for kind in _COVERS.get(name.rpartition(".")[2], ""):
            if not (scale.isfinite() & (scale > 0)).all():
                raise ValueError(f"{name} must be positive and finite. {_WAY_OUT}")
            layers[_layer_index(modules, name)][kind] = scale.float().reshape(-1, 1, 1)
    for index, found in layers.items():
        if len(found) == 1:
            raise ValueError(f"layer {index} has only one of k_scale and v_scale. {_WAY_OUT}")
    return dict(layers)
