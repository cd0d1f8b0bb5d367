"""Keeps quantised convolutions beside a checkpoint whose format holds them only wide.

The checkpoint has their dequantised values, which are right for any reader. A file of our own has
their codes, scales and recipes, as `flatten` gives them.
"""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_fp8.checkpoints import weights
from torch_fp8.checkpoints.tensors import Tensors
from torch_fp8.nn import flattening
from torch_fp8.nn.scaled_tensor import ScaledTensor

# It is a safetensors file, but readers take every file with that ending for a part of the model.
FILE = "convolutions.torch_fp8"


def among(state: Mapping[str, Tensor]) -> dict[str, ScaledTensor]:
    return {name: x for name, x in state.items() if isinstance(x, ScaledTensor) and x.taps}


def write(filters: Mapping[str, Tensor], folder: Path) -> None:
    from safetensors.torch import save_file

    if filters:
        save_file(flattening.flatten(filters), folder / FILE)


def read(folder: Path) -> dict[str, Tensor]:
    """By the model's names. Empty if the folder has no such file."""
    if not (folder / FILE).exists():
        return {}
    tensors = Tensors(folder / FILE)
    return flattening.unflatten({name: tensors.take(name).read() for name in tensors.names()})


def restore(model: Module, filters: Mapping[str, Any]) -> None:
    """Gives the model the codes of each weight that still has their values. Another program may
    have written new weights into the folder, and those count."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    restored: dict[Tensor, Parameter] = {}  # Tied weights stay tied.
    stale = []
    for name, saved in filters.items():
        wide = parameters.get(name)
        if wide is not None and (wide.is_meta or isinstance(wide, ScaledTensor)):
            continue
        own = None if wide is None else saved.to(wide.device)
        if wide is None or own is None or not torch.equal(own.dequantize().to(wide.dtype), wide):
            stale.append(name)
            continue
        new = Parameter(weights.for_device(own.to(wide.dtype)), requires_grad=False)
        layer, _, attribute = name.rpartition(".")
        model.get_submodule(layer)._parameters[attribute] = restored.setdefault(wide, new)
    if stale:
        warnings.warn(
            f"{FILE} does not match {len(stale)} of the checkpoint's weights, such as {stale[0]}, "
            "so those stay wide.",
            stacklevel=4,
        )
