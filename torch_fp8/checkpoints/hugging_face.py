"""What is needed of the transformers package, which is optional."""

import importlib.util
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module, Parameter


def transformers() -> Any:
    if not importlib.util.find_spec("transformers"):
        raise ValueError("Hugging Face models need: pip install 'transformers>=5' safetensors")
    return importlib.import_module("transformers")


def read_json(path: Path) -> dict[str, Any]:
    try:
        if not isinstance(document := json.loads(path.read_bytes()), dict):
            raise ValueError("it is not a JSON object")
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    return document


def fetch(name: str | Path, patterns: list[str]) -> Path:
    """A local path as it is, or else the folder of a model's files from the hub."""
    if (path := Path(name).expanduser()).exists():
        return path
    transformers()
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(str(name), allow_patterns=patterns))
    except Exception as error:  # The hub's client has many kinds.
        cause = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{name} is neither a path here nor a model that the hub serves: {cause}"
        ) from error


def read_config(name: str | Path) -> Any:
    """`name` is a model on the hub, its folder, or its config file. No code of the model's runs."""
    path = fetch(name, ["config.json", "hf_quant_config.json"])
    path = path / "config.json" if path.is_dir() else path
    fields, known = read_json(path), transformers().CONFIG_MAPPING
    if (kind := fields.get("model_type")) not in known:
        raise ValueError(f"{path} has model_type {kind!r}, which transformers does not know")
    if (
        not fields.get("quantization_config")
        and (modelopt := path.with_name("hf_quant_config.json")).exists()
    ):
        fields["quantization_config"] = {
            "quant_method": "modelopt",
            **read_json(modelopt).get("quantization", {}),
        }
    try:
        return known[kind].from_dict(fields)
    except Exception as error:  # Each model checks its own fields in its own way.
        raise ValueError(f"{path} is not a valid config: {error}") from error


def build(config: Any, dtype: torch.dtype | None = None) -> Any:
    """The model that a config describes, with new weights."""
    library = transformers()
    named = next(iter(config.architectures or ()), "")
    if kind := getattr(library, named, None):
        return kind._from_config(config, dtype=dtype)
    causal = type(config) in library.MODEL_FOR_CAUSAL_LM_MAPPING
    return (library.AutoModelForCausalLM if causal else library.AutoModel).from_config(
        config, dtype=dtype
    )


@contextmanager
def without_weights() -> Iterator[None]:
    """Modules made in here have their parameters on the meta device, and real buffers."""

    def to_meta(module: Module, name: str, parameter: Parameter) -> Any:
        return (
            None if parameter.is_meta else Parameter(parameter.to("meta"), parameter.requires_grad)
        )

    hook = torch.nn.modules.module.register_module_parameter_registration_hook(to_meta)
    try:
        yield
    finally:
        hook.remove()


def _transforms(model: Module) -> list[Any]:
    from transformers.conversion_mapping import get_model_conversion_mapping

    return get_model_conversion_mapping(model, add_legacy=False)


def renamer(model: Module, to_file: bool = False) -> Callable[[str], str]:
    """Turns a tensor's name in published checkpoints into its name in memory, or back."""
    from transformers.core_model_loading import WeightRenaming

    rules = [rule for rule in _transforms(model) if isinstance(rule, WeightRenaming)]
    if to_file:
        rules = [rule.reverse_transform() for rule in reversed(rules)]

    def rename(name: str) -> str:
        for rule in rules:
            name = rule.rename_source_key(name)[0]
        return name

    return rename


def expert_names(model: Module) -> dict[str, tuple[str, ...]]:
    """The layers of one expert in a checkpoint, for each joined projection of the model."""
    if any(".w1." in pattern for rule in _transforms(model) for pattern in rule.source_patterns):
        return {"gate_up_proj": ("w1", "w3"), "up_proj": ("w1",), "down_proj": ("w2",)}
    return {
        "gate_up_proj": ("gate_proj", "up_proj"),
        "up_proj": ("up_proj",),
        "down_proj": ("down_proj",),
    }
