"""Fills plain modules from ComfyUI's scaled-FP8 files."""

import os
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_fp8 import devices, integrations
from torch_fp8.checkpoints import reading, schemes, weights
from torch_fp8.checkpoints.hugging_face import json_object, section_of
from torch_fp8.checkpoints.schemes import Scheme
from torch_fp8.checkpoints.tensors import Lazy, Tensors
from torch_fp8.nn import pairing, restoration, selection
from torch_fp8.nn.conversion import freeze_layers
from torch_fp8.nn.linear import is_conv1d
from torch_fp8.nn.quantization import Model
from torch_fp8.nn.scaled_tensor import ScaledTensor
from torch_fp8.nn.state import own_state

_FORMATS = ("float8_e4m3fn", "float8_e5m2")


def _common_prefix(own: dict[str, Tensor], tensors: Tensors) -> str:
    """What a file puts before the module's own names, such as `model.diffusion_model.`."""
    prefixes = Counter(
        name[:start]
        for name in tensors.names()
        for start in (0, *(i + 1 for i, character in enumerate(name) if character == "."))
        if name[start:] in own
    )
    return max(prefixes, key=lambda prefix: (prefixes[prefix], -len(prefix)), default="")


def _read(module: Module, own: dict[str, Tensor], path: Path) -> dict[str, Lazy]:
    tensors = Tensors(path)
    tensors.keep_only(prefix := _common_prefix(own, tensors))
    header = tensors.metadata.get("_quantization_metadata", "{}")
    described = section_of(json_object(header, f"_quantization_metadata of {path}"), "layers", path)
    # The older files mark that inputs are to stay wide by the size of this tensor.
    marker = tensors.take_any("scaled_fp8")
    all_wide = marker is not None and marker.read().numel() == 2
    options: dict[str, Any] = {}
    layers = dict(module.named_modules(remove_duplicate=False))
    for name in layers:
        note = tensors.take_any(f"{name}.comfy_quant".lstrip("."))
        options[name] = (
            section_of(described, prefix + name, path) or section_of(described, name, path)
            if note is None
            else json_object(bytes(note.read().tolist()), f"{name}.comfy_quant of {path}")
        )
        if (kind := options[name].get("format", _FORMATS[0])) not in _FORMATS:
            raise schemes.UnsupportedError("ComfyUI's format", f"{kind} for {name}")

    def use_of(key: str) -> reading.Use | None:
        name, _, attribute = key.rpartition(".")
        if name not in layers or attribute != "weight" or not selection.matrices_of(layers[name]):
            return None
        inputs: str | None = schemes.STATIC if reading.has_input_scale(tensors, key) else "row"
        if all_wide or options[name].get("full_precision_matrix_mult"):
            inputs = None
        turned = is_conv1d(layers[name]) or getattr(layers[name], "replaces_conv1d", False)
        return reading.Use(Scheme("tensor", inputs), False, turned)

    reading.refuse_bare_codes(tensors, lambda key: key in own and own[key].is_floating_point())
    # A file that was only cast to FP8 has no scales at all.
    linear = [key for key in tensors.names() if tensors.is_fp8(key) and use_of(key)]
    unscaled = [key for key in linear if not reading.has_scale(tensors, key)]
    if unscaled and (unscaled != linear or marker or any(options.values())):
        raise ValueError(f"{unscaled[0]} is FP8, but {path} has no weight_scale for it")
    return reading.take_all(tensors, use_of, torch.float32, unscaled=True)


def _put(module: Module, values: dict[str, Tensor]) -> None:
    """Tied tensors stay tied, unless the file has different values for them."""
    state = module.state_dict(keep_vars=True)
    new: dict[Tensor, Tensor] = {}
    for name, value in values.items():
        old = state[name]
        if isinstance(old, Parameter):
            value = Parameter(value, old.requires_grad and not isinstance(value, ScaledTensor))
        first = new.setdefault(old, value)
        values[name] = first if first is value or torch.equal(first, value) else value
    for name, old in state.items():
        if old in new:
            parent, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(parent), attribute, values.get(name, new[old]))


def load_into(
    module: Model, path: str | os.PathLike[str], device: devices.DeviceLike = None
) -> Model:
    """Fills a module from a ComfyUI scaled-FP8 safetensors file, and returns it.

    Linear layers that the file has in FP8 are replaced. The module may be on the meta device. A
    failure leaves it as it was.

    Args:
        device: by default the module's own or, from the meta device, the GPU if there is one.
    """
    present = next((p.device for p in module.parameters() if not p.is_meta), None)
    target = devices.resolve(present if device is None else device)
    own = own_state(module)
    stored = _read(module, own, Path(path).expanduser())
    needed = [name for name, _ in module.named_parameters() if name in own]
    needed += [name for name, buffer in module.named_buffers() if buffer.is_meta]
    if missing := [name for name in needed if name not in stored]:
        raise ValueError(f"{path} lacks {missing[0]}. The module is unchanged.")
    if unused := reading.check_unused(module, stored.keys() - own.keys()):
        warnings.warn(f"the module has no place for {unused[0]} of {path}", stacklevel=2)

    values = {}
    for name in (name for name in own if name in stored):
        value, shape = stored[name].read(), list(own[name].shape)
        if list(value.shape) != shape:
            raise ValueError(f"{name} is {list(value.shape)}, but the model needs {shape}")
        values[name] = weights.for_device(value.to(target, own[name].dtype))
    restoration.restore(module)
    _put(module, values)
    pairing.pair_weights(module.to(target))
    filled = freeze_layers(module)
    integrations.attach(filled, "tensor")
    return filled
