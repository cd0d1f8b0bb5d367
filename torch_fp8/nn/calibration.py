"""Fixes the scales of a quantised model's inputs from sample data."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_fp8.nn import conv, selection
from torch_fp8.nn.linear import Linear
from torch_fp8.nn.quantization import Model
from torch_fp8.nn.scaled_tensor import ScaledTensor
from torch_fp8.reference import input_dtype


def _run(model: Module, batch: Any) -> None:
    if isinstance(batch, Mapping):
        model(**batch)
    else:
        model(*batch) if isinstance(batch, tuple | list) else model(batch)


def _holder(layer: Module) -> Any:
    """What has the static scale, if the layer quantises its input."""
    if isinstance(layer, Linear):
        return None if layer.learns or layer.weight_only else layer
    multiplies = selection.matrices_of(layer) or type(layer) in conv.KINDS
    weight = layer._parameters.get("weight") if multiplies else None
    return weight if isinstance(weight, ScaledTensor) and not weight.weight_only else None


@torch.no_grad()
def calibrate(model: Model, batches: Iterable[Any]) -> Model:
    """Gives each layer that quantises its input one static scale, for the largest value it sees.

    Later inputs saturate beyond that. A layer that no batch reaches keeps the scaling that it had.

    Args:
        batches: each is the model's one argument, a tuple of arguments, or a dict of keywords.
    """
    names = {layer: name for name, layer in model.named_modules() if _holder(layer) is not None}
    if offloaded := [name for layer, name in names.items() if layer.weight.is_meta]:
        raise ValueError(f"{offloaded[0]} is on the meta device. Calibrate before offloading.")
    if not names:
        raise ValueError(
            "the model has no layer that quantises its input. Quantise it first, to FP8 or int8 "
            "and without weight_only."
        )
    largest: dict[Any, Tensor] = {}

    def observe(layer: Module, arguments: tuple[Tensor, ...], keywords: dict[str, Tensor]) -> None:
        if (x := arguments[0] if arguments else next(iter(keywords.values()))).numel():
            amax = x.abs().amax().float()
            holder = _holder(layer)  # Layers may share a ScaledTensor.
            largest[holder] = amax.maximum(largest.get(holder, amax))

    earlier = {layer: _holder(layer).input_scale for layer in names}
    hooks = [layer.register_forward_pre_hook(observe, with_kwargs=True) for layer in names]
    try:
        for layer in names:
            _holder(layer).input_scale = None  # An old scale would clip what the later layers see.
        for batch in batches:
            _run(model, batch)
    finally:
        for hook, layer in zip(hooks, names, strict=True):
            hook.remove()
            _holder(layer).input_scale = earlier[layer]
    if not largest:
        raise ValueError("no batch reached a converted layer.")
    bad = {holder for holder, amax in largest.items() if not amax.isfinite()}
    for layer, name in names.items():
        if _holder(layer) in bad:
            raise ValueError(f"the input of {name} had NaN or infinity. The model is unchanged.")
    for holder, amax in largest.items():
        if amax > 0:
            dtype = input_dtype(holder.frozen.weight, True)
            scale = amax / (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max
            holder.input_scale = scale.clamp(min=2.0**-126).reshape(1)
    return model
