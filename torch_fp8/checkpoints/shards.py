"""Writes safetensors shards one at a time, so that the copies for only one are in memory."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from numbers import Real
from pathlib import Path

import torch
from torch import Tensor

from torch_fp8.nn.report import bytes_of
from torch_fp8.nn.scaled_tensor import ScaledTensor

_NUMBERED_LAYER = re.compile(r".*?\.\d+\.")


def _split(sizes: Mapping[str, int], limit: int | str) -> list[list[str]]:
    from huggingface_hub import split_state_dict_into_shards_factory

    shards = split_state_dict_into_shards_factory(
        dict(sizes), get_storage_size=int, filename_pattern="{suffix}", max_shard_size=limit
    )
    return list(shards.filename_to_tensors.values())


def check_limit(limit: object) -> None:
    size = (
        re.fullmatch(r"(\d+\.?\d*) *[KMGT]B", limit.strip().upper()) if type(limit) is str else None
    )
    number = float(size[1]) if size else limit
    if not isinstance(number, Real) or not float(number) > 0:
        raise ValueError(
            f"max_shard_size is {limit!r}, but it must be a positive number of bytes, or a size "
            "in KB, MB, GB or TB, such as '5GB'."
        )


def batches(state: Mapping[str, Tensor], limit: int | str) -> Iterator[dict[str, Tensor]]:
    """Parts of about a shard's size. A family's layout may join any tensors of one numbered layer,
    or any that are outside the quantised layers, so those are never parted."""
    layers = {name: match[0] if (match := _NUMBERED_LAYER.match(name)) else "" for name in state}
    quantized = {layers[name] for name, each in state.items() if isinstance(each, ScaledTensor)}
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, layer in layers.items():
        groups[layer if layer in quantized else ""][name] = state[name]
    sizes = {layer: sum(map(bytes_of, group.values())) for layer, group in groups.items()}
    for chosen in _split(sizes, limit):
        yield {name: tensor for layer in chosen for name, tensor in groups[layer].items()}


def _plain(tensor: Tensor) -> Tensor:
    values = tensor.dequantize() if isinstance(tensor, ScaledTensor) else tensor
    return values.to("cpu", copy=True, memory_format=torch.contiguous_format)


class Writer:
    """A shard's name holds their count, so each gets it only in `finish`."""

    def __init__(self, folder: Path, limit: int | str) -> None:
        self._folder, self._limit = folder, limit
        self._files: list[Path] = []
        self._bytes = 0
        self.places: dict[str, int] = {}  # Each tensor's shard.

    def add(self, state: Mapping[str, Tensor]) -> None:
        """A `ScaledTensor` is written wide."""
        from safetensors.torch import save_file

        if twice := state.keys() & self.places.keys():
            raise ValueError(f"{min(twice)} spans several shards. Pass a larger max_shard_size.")
        sizes = {name: tensor.nbytes for name, tensor in state.items()}
        self._bytes += sum(sizes.values())
        for names in _split(sizes, self._limit):
            self.places |= dict.fromkeys(names, len(self._files))
            self._files.append(file := self._folder / f"{len(self._files)}.safetensors")
            save_file({name: _plain(state[name]) for name in names}, file, {"format": "pt"})

    def finish(self) -> None:
        if (count := len(self._files)) == 1:
            self._files[0].rename(self._folder / "model.safetensors")
            return
        names = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
        for file, name in zip(self._files, names, strict=True):
            file.rename(self._folder / name)
        places = {tensor: names[shard] for tensor, shard in self.places.items()}
        index = {"metadata": {"total_size": self._bytes}, "weight_map": places}
        (self._folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
