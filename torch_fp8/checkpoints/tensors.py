"""The tensors of a checkpoint, read one at a time from its safetensors files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_fp8.checkpoints.hugging_face import read_json


def _files_of(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (index := path / "model.safetensors.index.json").exists():
        names = set(read_json(index).get("weight_map", {}).values())
        if strays := [name for name in names if Path(name).name != name]:
            raise ValueError(f"{index} names {strays[0]}, which is outside its folder")
        return [path / name for name in sorted(names)]
    if (single := path / "model.safetensors").exists():
        return [single]
    if not (found := sorted(path.glob("*.safetensors"))):
        raise FileNotFoundError(f"{path} has no .safetensors files")
    return found


class Tensors:
    def __init__(self, path: Path, device: torch.device) -> None:
        """`path` is a file, or a folder of one file or of shards."""
        from safetensors import SafetensorError, safe_open

        self.device = device
        self.metadata: dict[str, str] = {}
        self._places: dict[str, tuple[Any, str]] = {}
        for file in _files_of(path):
            try:
                opened = safe_open(file, "pt")
            except SafetensorError as error:
                raise ValueError(f"{file} is damaged or incomplete: {error}") from error
            self.metadata.update(opened.metadata() or {})
            self._places.update({key: (opened, key) for key in opened.keys()})  # noqa: SIM118

    def rename(self, new_name: Callable[[str], str]) -> None:
        self._places = {new_name(name): place for name, place in self._places.items()}

    def names(self) -> list[str]:
        """Of those that have not been taken."""
        return list(self._places)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def name_in_file(self, name: str) -> str:
        return self._places[name][1]

    def is_fp8(self, name: str) -> bool:
        if name not in self:
            return False
        file, key = self._places[name]
        return file.get_slice(key).get_dtype().startswith("F8_")

    def take(self, name: str) -> Tensor:
        if name not in self:
            raise ValueError(f"the checkpoint has no tensor {name}")
        file, key = self._places.pop(name)
        # A copy, as the file may be overwritten while the model lives.
        return file.get_tensor(key).to(self.device, copy=True)

    def take_any(self, *names: str) -> Tensor | None:
        return next((self.take(name) for name in names if name in self), None)
