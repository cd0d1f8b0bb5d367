"""Fills plain modules from ComfyUI's scaled-FP8 files."""

import json
import os
from collections import Counter
from pathlib import Path

import torch
from torch.nn import Module

from torch_fp8 import devices
from torch_fp8.checkpoints import schemes, weights
from torch_fp8.checkpoints.filling import finish, replace_linears
from torch_fp8.checkpoints.schemes import Scheme
from torch_fp8.checkpoints.tensors import Tensors
from torch_fp8.nn.conversion import Model
from torch_fp8.nn.functional import Frozen

_FORMATS = ("float8_e4m3fn", "float8_e5m2")


def _common_prefix(module: Module, tensors: Tensors) -> str:
    """What a file puts before the module's own names, such as `model.diffusion_model.`."""
    own = set(module.state_dict())
    prefixes = Counter(
        name[:start]
        for name in tensors.names()
        for start in (0, *(i + 1 for i, character in enumerate(name) if character == "."))
        if name[start:] in own
    )
    return max(prefixes, key=lambda prefix: (prefixes[prefix], -len(prefix)), default="")


def load_into(
    module: Model, path: str | os.PathLike[str], device: devices.DeviceLike = None
) -> Model:
    """Fills a module from a ComfyUI scaled-FP8 safetensors file, and returns it.

    Linear layers that the file has in FP8 are replaced. The module may be on the meta device.

    Args:
        device: by default the module's own or, from the meta device, the GPU if there is one.
    """
    own = next((p.device for p in module.parameters() if not p.is_meta), None)
    tensors = Tensors(Path(path).expanduser(), devices.resolve(own if device is None else device))
    prefix = _common_prefix(module, tensors)
    tensors.rename(
        lambda name: name[len(prefix) :] if name.startswith(prefix) else f"{name} (outside)"
    )
    described = json.loads(tensors.metadata.get("_quantization_metadata", "{}")).get("layers", {})
    if missing := [name for name, _ in module.named_parameters() if name not in tensors]:
        raise ValueError(f"{path} lacks {missing[0]}. The module is unchanged.")
    # The older files mark that inputs are to stay wide by the size of this tensor.
    marker = tensors.take_any("scaled_fp8")
    all_wide = marker is not None and marker.numel() == 2
    options = {}
    for name, _ in module.named_modules():
        note = tensors.take_any(f"{name}.comfy_quant")
        in_header = described.get(prefix + name) or described.get(name) or {}
        options[name] = in_header if note is None else json.loads(bytes(note.tolist()))
        if (kind := options[name].get("format", _FORMATS[0])) not in _FORMATS:
            raise schemes.UnsupportedError("ComfyUI's format", f"{kind} for {name}")

    def read(name: str, shape: torch.Size) -> tuple[Frozen, Scheme]:
        inputs: str | None = schemes.STATIC if weights.has_input_scale(tensors, name) else "row"
        if all_wide or options[name].get("full_precision_matrix_mult"):
            inputs = None
        scheme = Scheme("tensor", inputs)
        return weights.read(tensors, name, shape, scheme, unscaled=True), scheme

    replace_linears(module, tensors, read)
    finish(module, tensors, Path(path))
    return module
