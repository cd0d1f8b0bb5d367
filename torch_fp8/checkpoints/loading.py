"""Opens Hugging Face models that were saved in FP8."""

import os
from typing import Any

import torch
from torch.nn import Module, Parameter

from torch_fp8 import devices
from torch_fp8.checkpoints import hugging_face, schemes, weights
from torch_fp8.checkpoints.filling import Reader, finish, for_device, replace_linears
from torch_fp8.checkpoints.schemes import Scheme
from torch_fp8.checkpoints.tensors import Tensors
from torch_fp8.formats import HALF_DTYPES
from torch_fp8.nn import Experts, GroupedLinear, experts
from torch_fp8.nn.functional import Frozen


def _replace_experts(model: Module, tensors: Tensors, read: Reader) -> None:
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
                    for_device(frozen), bias, scaling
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
    if not any(map(tensors.is_fp8, tensors.names())):
        raise ValueError(f"the config in {folder} describes FP8 weights, but its files have none")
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

    replace_linears(model, tensors, read)
    _replace_experts(model, tensors, read)
    finish(model, tensors, folder)
    if (folder / "generation_config.json").exists() and model.can_generate():
        model.generation_config = hugging_face.transformers().GenerationConfig.from_pretrained(
            folder
        )
    return model.eval()
