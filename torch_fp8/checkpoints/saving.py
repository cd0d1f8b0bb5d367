"""Writes a converted model as a compressed-tensors checkpoint."""

import copy
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_fp8.checkpoints import hugging_face, schemes, weights
from torch_fp8.checkpoints.schemes import Scheme
from torch_fp8.nn import Conv2d, Experts, GatedMLP, GroupedLinear, Linear
from torch_fp8.nn.functional import Frozen
from torch_fp8.nn.selection import is_linear
from torch_fp8.recipes import RECIPES


def _stored_layers(model: Module) -> Iterator[tuple[str, Frozen, str]]:
    """Each FP8 layer as a checkpoint has it, with its scaling. Every expert is on its own."""
    parts_of = hugging_face.expert_names(model)
    for name, layer in model.named_modules(remove_duplicate=False):
        parent, _, projection = name.rpartition(".")
        if isinstance(layer, Conv2d | GatedMLP) or (
            isinstance(layer, GroupedLinear) and layer.bias is not None
        ):
            raise ValueError(f"compressed-tensors cannot hold {name}. Save the state_dict instead.")
        if isinstance(layer, GroupedLinear) and isinstance(model.get_submodule(parent), Experts):
            parts = parts_of[projection]
            for index, expert in enumerate(weights.split(layer.frozen, len(parts), layer.scaling)):
                for part, frozen in zip(parts, expert, strict=True):
                    yield f"{parent}.{index}.{part}", frozen, layer.scaling
        elif isinstance(layer, Linear) and layer.learns:
            yield name, Linear.from_float(layer, layer.scaling).frozen, layer.scaling
        elif isinstance(layer, Linear):
            yield name, layer.frozen, layer.scaling


def _tensors_of(name: str, frozen: Frozen, scaling: str) -> dict[str, Tensor]:
    weight, scale, _, input_scale = weights.as_ocp(frozen)
    layout = RECIPES[scaling].weight
    scale = scale.view(torch.uint8) if layout.dtype == torch.float8_e8m0fnu else scale
    tensors = {"weight": weight, "weight_scale": scale if layout.block_rows else scale.reshape(1)}
    if input_scale is not None:
        tensors["input_scale"] = input_scale
    return {f"{name}.{suffix}": tensor for suffix, tensor in tensors.items()}


def _write_shards(state: dict[str, Tensor], folder: Path, max_shard_size: int | str) -> None:
    from huggingface_hub import split_torch_state_dict_into_shards
    from safetensors.torch import save_file

    sizes = {name: torch.empty_like(tensor, device="meta") for name, tensor in state.items()}
    shards = split_torch_state_dict_into_shards(sizes, max_shard_size=max_shard_size)
    for file, names in shards.filename_to_tensors.items():
        contiguous = torch.contiguous_format
        shard = {
            name: state[name].detach().to("cpu", copy=True, memory_format=contiguous)
            for name in names
        }
        save_file(shard, folder / file, {"format": "pt"})
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def save(model: Any, path: str | os.PathLike[str], max_shard_size: int | str = "5GB") -> None:
    """Writes a converted or loaded Hugging Face model to a folder, in compressed-tensors' format.

    Layers that are being trained are quantised on the way. A checkpoint that is already in the
    folder is replaced only once the new one is whole.
    """
    if not hasattr(model, "config") or not hasattr(model, "save_pretrained"):
        raise TypeError(
            f"save takes a Hugging Face model, not {type(model).__name__}. "
            "For any other module, save its state_dict."
        )
    layers = list(_stored_layers(model))
    if not layers:
        raise ValueError("the model has no FP8 layers. Pass it to torch_fp8.convert first.")
    rename = hugging_face.renamer(model, to_file=True)
    state, seen = {}, set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        parent, _, attribute = name.rpartition(".")
        if isinstance(model.get_submodule(parent), Linear):
            if attribute == "bias":
                state[name] = tensor
        elif id(tensor) not in seen:  # Of tied weights, a checkpoint has the first.
            state[name] = tensor
            seen.add(id(tensor))
    for layer in layers:
        state.update(_tensors_of(*layer))

    def stored(name: str) -> str:
        return rename(f"{name}.weight").removesuffix(".weight")

    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = next(t.dtype for t in state.values() if t.is_floating_point() and t.itemsize > 1)
    config.quantization_config = schemes.write(
        {
            stored(name): Scheme(
                scaling, frozen.input_scaling if frozen.input_scale is None else schemes.STATIC
            )
            for name, frozen, scaling in layers
        },
        sorted(
            {
                each
                for name, layer in model.named_modules()
                if is_linear(layer) or name.endswith((".gate", ".router"))
                for each in (name, stored(name))
            }
        ),
    )

    folder = Path(path).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving_", dir=folder) as draft:
        _write_shards(
            {rename(name): tensor for name, tensor in state.items()}, Path(draft), max_shard_size
        )
        config.save_pretrained(draft)
        if model.can_generate():
            model.generation_config.save_pretrained(draft)
        written = {file.replace(folder / file.name) for file in list(Path(draft).iterdir())}
    earlier = (
        "model.safetensors",
        "model.safetensors.index.json",
        "model-?????-of-?????.safetensors",
    )
    for stale in {file for pattern in earlier for file in folder.glob(pattern)} - written:
        stale.unlink()
