"""Swaps a model's layers for FP8 ones."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch.nn import Module

from torch_fp8.formats import HALF_DTYPES
from torch_fp8.nn import selection
from torch_fp8.nn.conv import Conv2d
from torch_fp8.nn.experts import Experts, is_experts
from torch_fp8.nn.linear import Linear, check_options

Model = TypeVar("Model", bound=Module)


def _converted(layer: Module, scaling: str, weight_only: bool, training: bool) -> Module:
    if is_experts(layer):
        return Experts.from_float(layer, scaling, weight_only)
    if isinstance(layer, torch.nn.Conv2d):
        return Conv2d(layer, scaling, weight_only, training)
    return Linear.from_float(layer, scaling, weight_only, training)


def disable_fused_paths(model: Module) -> None:
    """torch's encoder has a path that reads its layers' weights instead of calling them."""
    for module in model.modules():
        if isinstance(module, torch.nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, torch.nn.TransformerEncoder):
            module.use_nested_tensor = False


def convert(
    model: Model,
    scaling: str = "row",
    weight_only: bool = False,
    training: bool = False,
    skip: str | Iterable[str] | None = None,
    convolutions: bool = False,
) -> Model:
    """Replaces linear layers and Hugging Face's experts in place, and returns the model.

    Args:
        scaling, weight_only, training: as for `nn.Linear`. Training leaves experts wide.
        skip: glob patterns of module names to leave alone. By default, the output head. A layer
            whose weight is tied to one that is not converted is also left, so that they stay tied.
        convolutions: also replace each `torch.nn.Conv2d` that has one group.
    """
    check_options(scaling, weight_only, training)
    groups = selection.layers_to_convert(model, skip, not training, convolutions)
    places = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        places[id(module)].append(name)
    for layer, *_ in groups:
        if (dtype := next(layer.parameters()).dtype) not in (*HALF_DTYPES, torch.float32):
            raise TypeError(
                f"{places[id(layer)][0] or 'the layer'}.weight is {dtype}, but convert "
                "takes float32, bfloat16 and float16. The model is unchanged."
            )
    if groups == [[model]]:
        alone: Any = _converted(model, scaling, weight_only, training)
        return alone

    # Each wide weight is freed as soon as it is replaced, so memory use only falls.
    while groups:
        first = None
        for layer in groups.pop():
            replacement = _converted(layer, scaling, weight_only, training)
            holder: Any = replacement.linear if isinstance(replacement, Conv2d) else replacement
            if first is None:
                first = holder
            else:
                holder.weight = first.weight
            for name in places[id(layer)]:
                model.set_submodule(name, replacement)
    disable_fused_paths(model)
    return model
