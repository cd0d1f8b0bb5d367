"""Fills models from FP8 checkpoints, a layer at a time and with no wide copy."""

import json
import os
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_fp8 import devices, ops
from torch_fp8.checkpoints import hugging_face, schemes, weights
from torch_fp8.checkpoints.schemes import Scheme
from torch_fp8.checkpoints.tensors import Tensors
from torch_fp8.formats import FP8_DTYPES, HALF_DTYPES
from torch_fp8.nn import Experts, GroupedLinear, Linear, experts
from torch_fp8.nn.conversion import Model, disable_fused_paths
from torch_fp8.nn.functional import Frozen
from torch_fp8.nn.linear import weight_of
from torch_fp8.nn.selection import is_linear

# Reads the FP8 layer that has this name and a weight of this shape.
_Reader = Callable[[str, torch.Size], tuple[Frozen, Scheme]]


def _for_device(frozen: Frozen) -> Frozen:
    is_fnuz = devices.native_dtype(frozen.weight.device) == torch.float8_e4m3fnuz
    return weights.as_fnuz(frozen) if is_fnuz else frozen


def _replace_linears(model: Module, tensors: Tensors, read: _Reader) -> None:
    for name, layer in list(model.named_modules()):
        if is_linear(layer) and tensors.is_fp8(f"{name}.weight"):
            frozen, scheme = read(name, weight_of(layer).shape)
            bias: Any = layer.bias
            model.set_submodule(
                name, Linear.from_quantized(_for_device(frozen), bias, scheme.scaling)
            )
    disable_fused_paths(model)


def _replace_experts(model: Module, tensors: Tensors, read: _Reader) -> None:
    """Checkpoints have a layer for each expert, and the model one weight for all of them."""
    parts_of = hugging_face.expert_names(model)
    for name, source in list(model.named_modules()):
        if not experts.is_experts(source):
            continue
        projections = {}
        for projection, weight in experts.weights_of(source).items():
            parts = parts_of[projection]
            layers = [[f"{name}.{index}.{part}" for part in parts] for index in range(len(weight))]
            if tensors.is_fp8(f"{layers[0][0]}.weight"):
                shape = weight[0].chunk(len(parts))[0].shape
                loaded = [[read(layer, shape) for layer in expert] for expert in layers]
                scaling = loaded[0][0][1].scaling
                frozen = weights.joined([[part for part, _ in each] for each in loaded], scaling)
                bias = getattr(source, f"{projection}_bias", None)
                projections[projection] = GroupedLinear.from_quantized(
                    _for_device(frozen), bias, scaling
                )
            elif f"{layers[0][0]}.weight" in tensors:
                wide = torch.cat(
                    [tensors.take(f"{layer}.weight") for each in layers for layer in each]
                )
                setattr(source, projection, Parameter(wide.view(weight.shape).to(weight.dtype)))
            elif tensors.is_fp8(f"{name}.{projection}"):
                raise schemes.UnsupportedError("FP8", f"the joined experts {name}.{projection}")
        if len(projections) == 1:
            raise schemes.UnsupportedError(
                "FP8", f"only one of the projections of {name} quantised"
            )
        if projections:
            model.set_submodule(name, Experts(source, projections))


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


def _finish(model: Module, tensors: Tensors, path: Path) -> None:
    if missing := _fill_the_rest(model, tensors):
        more = f" and {len(missing) - 1} more tensors" * (len(missing) > 1)
        raise ValueError(f"{path} lacks {missing[0]}{more}")
    model.to(tensors.device)
    if unused := [name for name in tensors.names() if name.endswith((".weight", ".bias"))]:
        more = f" and {len(unused) - 1} more tensors" * (len(unused) > 1)
        warnings.warn(f"the model has no place for {unused[0]}{more} of {path}", stacklevel=3)


def load(path_or_name: str | os.PathLike[str], device: devices.DeviceLike = None) -> Any:
    """Opens a Hugging Face model that was saved in FP8 by compressed-tensors, transformers
    (DeepSeek, Qwen), ModelOpt, Quark or `save`.

    Args:
        path_or_name: a folder, or a model on the hub.
        device: by default the GPU, if there is one.
    """
    target = devices.resolve(device)
    scheme_of = schemes.read(config := hugging_face.read_config(os.fspath(path_or_name)))
    folder = hugging_face.fetch(os.fspath(path_or_name), ["*.json", "*.safetensors"])
    folder = folder if folder.is_dir() else folder.parent
    tensors = Tensors(folder, target)
    vars(config).pop("quantization_config", None)  # The model that results needs no library's help.
    dtype = config.dtype if config.dtype in (*HALF_DTYPES, torch.float32) else torch.bfloat16
    with hugging_face.without_weights():
        model = hugging_face.build(config, dtype)
    tensors.rename(hugging_face.renamer(model))

    def read(name: str, shape: torch.Size) -> tuple[Frozen, Scheme]:
        stored = tensors.name_in_file(f"{name}.weight").removesuffix(".weight")
        if not (scheme := scheme_of(stored, "") or scheme_of(name, "Linear")):
            raise ValueError(f"{stored}.weight is FP8, but the config gives no scheme for it")
        return weights.read(tensors, name, shape, scheme), scheme

    _replace_linears(model, tensors, read)
    _replace_experts(model, tensors, read)
    _finish(model, tensors, folder)
    if (folder / "generation_config.json").exists() and model.can_generate():
        model.generation_config = hugging_face.transformers().GenerationConfig.from_pretrained(
            folder
        )
    return model.eval()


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
    options = {}
    for name, _ in module.named_modules():
        note = tensors.take_any(f"{name}.comfy_quant")
        in_header = described.get(prefix + name) or described.get(name) or {}
        options[name] = in_header if note is None else json.loads(bytes(note.tolist()))
        if (kind := options[name].get("format", "float8_e4m3fn")) not in (
            "float8_e4m3fn",
            "float8_e5m2",
        ):
            raise schemes.UnsupportedError("ComfyUI's format", f"{kind} for {name}")

    def read(name: str, shape: torch.Size) -> tuple[Frozen, Scheme]:
        wide = options[name].get("full_precision_matrix_mult") or (
            marker is not None and marker.numel() == 2
        )
        inputs = (
            None if wide else schemes.STATIC if weights.has_input_scale(tensors, name) else "row"
        )
        scheme = Scheme("tensor", inputs)
        return weights.read(tensors, name, shape, scheme, unscaled=True), scheme

    _replace_linears(module, tensors, read)
    _finish(module, tensors, Path(path))
    return module
