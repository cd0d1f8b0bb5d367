"""Fixes the scales of a converted model's inputs from sample data."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_fp8.formats import e4m3_like
from torch_fp8.nn.conversion import Model
from torch_fp8.nn.linear import Linear


def _run(model: Module, batch: Any) -> None:
    if isinstance(batch, Mapping):
        model(**batch)
    else:
        model(*batch) if isinstance(batch, tuple | list) else model(batch)


@torch.no_grad()
def calibrate(model: Model, batches: Iterable[Any]) -> Model:
    """Gives each converted layer one static input scale, for the largest value that it sees.

    Later inputs saturate beyond that. A layer that no batch reaches keeps the scaling that it had.

    Args:
        batches: each is the model's one argument, a tuple of arguments, or a dict of keywords.
    """
    names = {
        layer: name
        for name, layer in model.named_modules()
        if isinstance(layer, Linear) and not layer.learns and not layer.weight_only
    }
    if not names:
        raise ValueError("the model has no layer that quantises its input. Convert it first.")
    largest: dict[Linear, Tensor] = {}

    def observe(layer: Linear, arguments: tuple[Tensor, ...], keywords: dict[str, Tensor]) -> None:
        if (x := arguments[0] if arguments else keywords["input"]).numel():
            amax = x.abs().amax().float()
            largest[layer] = amax.maximum(largest.get(layer, amax))

    earlier = {layer: layer.input_scale for layer in names}
    hooks = [layer.register_forward_pre_hook(observe, with_kwargs=True) for layer in names]
    try:
        for layer in names:
            layer.input_scale = None  # An old scale would clip what the later layers see.
        for batch in batches:
            _run(model, batch)
    finally:
        for hook, layer in zip(hooks, names, strict=True):
            hook.remove()
            layer.input_scale = earlier[layer]
    if not largest:
        raise ValueError("no batch reached a converted layer.")
    if bad := [names[layer] for layer, amax in largest.items() if not amax.isfinite()]:
        raise ValueError(f"the input of {bad[0]} had NaN or infinity. The model is unchanged.")
    for layer, amax in largest.items():
        if amax > 0:
            scale = amax / torch.finfo(e4m3_like(layer.weight.dtype)).max
            layer.input_scale = scale.clamp(min=2.0**-126).reshape(1)
    return model
