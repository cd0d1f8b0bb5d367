"""The tensors of a checkpoint, read one at a time from its safetensors files."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from torch_fp8.checkpoints.hugging_face import read_json


def _weight_map(index: Path) -> dict[str, str]:
    places = read_json(index).get("weight_map", {})
    if not isinstance(places, dict) or not all(isinstance(x, str) for x in places.values()):
        raise ValueError(f"the weight_map of {index} must give a file's name for each tensor")
    if strays := [name for name in set(places.values()) if Path(name).name != name]:
        raise ValueError(f"{index} names {strays[0]}, which is outside its folder")
    return places


def _files_of(path: Path) -> tuple[list[Path], dict[str, str]]:
    """With the file that an index gives for each tensor."""
    if not path.is_dir():
        return [path], {}
    single = path / "model.safetensors"
    if (index := path / "model.safetensors.index.json").exists():
        places = _weight_map(index)
        shards = [path / name for name in sorted(set(places.values()))]
        # Where `save_pretrained` replaces shards with one file, it leaves their index behind.
        if any(map(Path.exists, shards)) or not single.exists():
            return shards, places
    if single.exists():
        return [single], {}
    if not (found := sorted(path.glob("*.safetensors"))):
        raise FileNotFoundError(f"{path} has no .safetensors files")
    return found, {}


@dataclass(frozen=True)
class Lazy:
    """A tensor that is read when it is indexed, which is how transformers takes one."""

    read: Callable[[], Tensor]
    is_quantized: bool = False

    def __getitem__(self, index: Any) -> Tensor:
        return self.read() if index is ... else self.read()[index]


class Tensors:
    def __init__(self, path: Path) -> None:
        """`path` is a file, or a folder of one file or of shards."""
        from safetensors import SafetensorError, safe_open

        self.metadata: dict[str, str] = {}
        self._places: dict[str, tuple[Any, str]] = {}
        files, indexed = _files_of(path)
        holders: dict[str, dict[str, Any]] = defaultdict(dict)
        for file in files:
            try:
                opened = safe_open(file, "pt")
            except SafetensorError as error:
                raise ValueError(f"{file} is damaged or incomplete: {error}") from error
            self.metadata.update(opened.metadata() or {})
            for key in opened.keys():  # noqa: SIM118
                holders[key][file.name] = opened
        for key, by_file in holders.items():
            first, *others = [indexed[key]] if indexed.get(key) in by_file else by_file
            if others:
                raise ValueError(
                    f"{first} and {others[0]} in {path} both hold {key}. Keep one checkpoint's "
                    "files in a folder."
                )
            self._places[key] = by_file[first], key

    def keep_only(self, prefix: str) -> None:
        """Those that have the prefix lose it."""
        places = self._places.items()
        self._places = {k.removeprefix(prefix): v for k, v in places if k.startswith(prefix)}

    def names(self) -> list[str]:
        """Of those that have not been taken."""
        return list(self._places)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def shape(self, name: str) -> list[int]:
        file, key = self._places[name]
        return file.get_slice(key).get_shape()

    def is_fp8(self, name: str) -> bool:
        file, key = self._places[name]
        return file.get_slice(key).get_dtype().startswith(("F8_E4M3", "F8_E5M2"))

    def is_integer(self, name: str) -> bool:
        file, key = self._places[name]
        return file.get_slice(key).get_dtype() in ("U8", "I8", "I32")

    def take(self, name: str) -> Lazy:
        file, key = self._places.pop(name)
        # A copy, as the file may be overwritten while the model lives.
        return Lazy(lambda: file.get_tensor(key).clone())

    def take_any(self, *names: str) -> Lazy | None:
        return next((self.take(name) for name in names if name in self), None)
