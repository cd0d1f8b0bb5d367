"""Puts a checkpoint's tensors into a module, a layer at a time and with no wide copy."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_fp8 import devices, ops
from torch_fp8.checkpoints import schemes, weights
from torch_fp8.checkpoints.schemes import Scheme
from torch_fp8.checkpoints.tensors import Tensors
from torch_fp8.formats import FP8_DTYPES
from torch_fp8.nn import Linear
from torch_fp8.nn.conversion import disable_fused_paths
from torch_fp8.nn.functional import Frozen
from torch_fp8.nn.linear import weight_of
from torch_fp8.nn.selection import is_linear

# Reads the FP8 layer that has this name and a weight of this shape.
Reader = Callable[[str, torch.Size], tuple[Frozen, Scheme]]


def for_device(frozen: Frozen) -> Frozen:
    is_fnuz = devices.native_dtype(frozen.weight.device) == torch.float8_e4m3fnuz
    return weights.as_fnuz(frozen) if is_fnuz else frozen


def replace_linears(model: Module, tensors: Tensors, read: Reader) -> None:
    for name, layer in list(model.named_modules()):
        if is_linear(layer) and tensors.is_fp8(f"{name}.weight"):
            frozen, scheme = read(name, weight_of(layer).shape)
            bias: Any = layer.bias
            model.set_submodule(
                name, Linear.from_quantized(for_device(frozen), bias, scheme.scaling)
            )
    disable_fused_paths(model)


def _widened(tensors: Tensors, name: str) -> Tensor:
    """An FP8 tensor of a layer that has no FP8 form, such as a convolution."""
    value = tensors.take(name)
    if value.dtype not in FP8_DTYPES:
        return value
    layer = name.removesuffix(".weight")
    scale = tensors.take_any(*(f"{layer}.{suffix}" for suffix in weights.WEIGHT_SCALES))
    if scale is not None and scale.numel() != 1:
        raise schemes.UnsupportedError(
            "FP8", f"several scales for {name}, which is not a linear layer"
        )
    return ops.cast(value, torch.float32, scale)


def _fill_the_rest(model: Module, tensors: Tensors) -> list[str]:
    """Returns the names of the tensors that the checkpoint lacks."""
    state = model.state_dict(keep_vars=True)
    done = {id(x) for layer in model.modules() if isinstance(layer, Linear) for x in layer.frozen}
    # Hugging Face models name what must stay in fp32, such as the bias that ranks experts.
    exact = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    filled: dict[int, Tensor] = {}
    for name, old in state.items():
        if name in tensors and id(old) not in done:
            value = _widened(tensors, name)
            if value.dtype != torch.float32 or exact.isdisjoint(name.split(".")):
                value = value.to(old.dtype)
            if value.shape != old.shape:
                raise ValueError(
                    f"{name} is {list(value.shape)}, but the model needs {list(old.shape)}"
                )
            new = Parameter(value, old.requires_grad) if isinstance(old, Parameter) else value
            filled.setdefault(id(old), new)  # Tied tensors stay tied.
    for name, old in state.items():
        if id(old) in filled:
            parent, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(parent), attribute, filled[id(old)])
    return [name for name, old in state.items() if id(old) not in filled and old.is_meta]


def finish(model: Module, tensors: Tensors, path: Path) -> None:
    if missing := _fill_the_rest(model, tensors):
        more = f" and {len(missing) - 1} more tensors" * (len(missing) > 1)
        raise ValueError(f"{path} lacks {missing[0]}{more}")
    model.to(tensors.device)
    if unused := [name for name in tensors.names() if name.endswith((".weight", ".bias"))]:
        more = f" and {len(unused) - 1} more tensors" * (len(unused) > 1)
        warnings.warn(f"the model has no place for {unused[0]}{more} of {path}", stacklevel=3)
