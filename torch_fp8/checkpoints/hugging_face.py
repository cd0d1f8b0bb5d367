"""What is needed of the transformers package, which is optional."""

import copy
import importlib.util
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_fp8.nn.state import own_state

_REQUIREMENT = "transformers>=5.17"

# transformers applies an adapter that lies beside a checkpoint.
ADAPTER_FILE = "adapter_config.json"


def transformers() -> Any:
    if not importlib.util.find_spec("transformers"):
        raise ValueError(f"Hugging Face models need: pip install '{_REQUIREMENT}' accelerate")
    return importlib.import_module("transformers")


def check_version(requirement: str = _REQUIREMENT) -> None:
    """Weights go through transformers' own loader, whose hooks differ in earlier releases."""
    transformers()
    from transformers.utils.versions import require_version

    require_version(requirement, f"Run: pip install '{requirement}'")


def json_object(content: str | bytes, source: str | Path) -> dict[str, Any]:
    try:
        if not isinstance(document := json.loads(content), dict):
            raise ValueError("it is not a JSON object")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot read {source}: {error}") from error
    return document


def read_json(path: Path) -> dict[str, Any]:
    return json_object(path.read_bytes(), path)


def fetch(name: str | Path, patterns: list[str], **options: Any) -> Path:
    """A local path as it is, or else the folder of a model's files from the hub.

    Args:
        options: for the hub's `snapshot_download`.
    """
    if (path := Path(name).expanduser()).exists():
        return path
    transformers()
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(str(name), allow_patterns=patterns, **options))
    except Exception as error:  # The hub's client has many kinds.
        cause = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{name} is neither a path here nor a model that the hub serves: {cause}"
        ) from error


def section_of(fields: dict[str, Any], name: str, path: Path) -> dict[str, Any]:
    if not isinstance(section := fields.get(name) or {}, dict):
        raise ValueError(f"{path} has {name} {section!r}, but it must be a JSON object")
    return section


def read_config(name: str | Path) -> Any:
    """`name` is a model on the hub, its folder, or its config file. No code of the model's runs."""
    path = fetch(name, ["config.json", "hf_quant_config.json"])
    path = path / "config.json" if path.is_dir() else path
    fields, known = read_json(path), transformers().CONFIG_MAPPING
    if not isinstance(kind := fields.get("model_type"), str) or kind not in known:
        raise ValueError(f"{path} has model_type {kind!r}, which transformers does not know")
    quantization = section_of(fields, "quantization_config", path)
    if not quantization.get("quant_method") and (
        (modelopt := path.with_name("hf_quant_config.json")).exists()
        or "quant_algo" in quantization
    ):
        beside = (
            section_of(read_json(modelopt), "quantization", modelopt) if modelopt.exists() else {}
        )
        fields["quantization_config"] = {**quantization, **beside, "quant_method": "modelopt"}
    try:
        return known[kind].from_dict(known[kind]._decode_special_floats(fields))
    except Exception as error:  # Each model checks its own fields in its own way.
        raise ValueError(f"{path} is not a valid config: {error}") from error


def build(config: Any, dtype: torch.dtype | None = None) -> Any:
    """The model that a config describes, with new weights."""
    library = transformers()
    named = next(iter(config.architectures or ()), "")
    causal = type(config) in library.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = library.AutoModelForCausalLM if causal else library.AutoModel
    kind = getattr(library, named, None)
    try:
        return (kind._from_config if kind else auto.from_config)(config, dtype=dtype)
    except KeyError as error:  # Such as an activation's name.
        raise ValueError(f"transformers does not know {error} of the model's config") from error


def read_generation_config(path: Path) -> Any:
    try:
        return transformers().GenerationConfig.from_pretrained(path.parent)
    except (OSError, TypeError, ValueError) as error:
        cause = error.__context__ or error  # transformers hides the place of a fault in the JSON.
        raise ValueError(f"{path} is not a valid config: {cause}") from error


def whole_state(model: Any) -> dict[str, Tensor]:
    """`own_state`, with the tensors that accelerate has offloaded."""
    from transformers.integrations.accelerate import load_offloaded_parameter

    state = own_state(model)
    return {k: load_offloaded_parameter(model, k) if v.is_meta else v for k, v in state.items()}


def as_published(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors with the names and the layout that the family's checkpoints have."""
    from transformers.core_model_loading import revert_weight_conversion

    # A loaded model would go back to the layout of its file, which may be an exporter's own.
    fresh = copy.copy(model)
    fresh._weight_conversions = None
    # A config that was read under another type's name is written under its class's own.
    alias = vars(model.config).pop("model_type", None)
    try:
        return revert_weight_conversion(fresh, state)
    finally:
        if alias:
            model.config.model_type = alias


class Names:
    """Follows a checkpoint's names to a model's, as transformers does when it loads them."""

    def __init__(self, model: Any, key_mapping: dict[str, str] | None = None) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping

        rules = get_model_conversion_mapping(model, key_mapping)
        self._converters = [rule for rule in rules if hasattr(rule, "operations")]
        self._renamings = [rule for rule in rules if not hasattr(rule, "operations")]
        self._prefix, self._state = model.base_model_prefix, model.state_dict()

    def renamed(self, key: str) -> tuple[str, str | None]:
        """The name, whether the model has it or not, and the pattern that converts the tensor."""
        from transformers.core_model_loading import rename_source_key

        return rename_source_key(key, self._renamings, self._converters, self._prefix, self._state)

    def targets(self, key: str) -> list[str]:
        """The model's tensors that this one goes into."""
        name, pattern = self.renamed(key)
        if name not in self._state:
            return [key] * (key in self._state)
        rule = next((each for each in self._converters if pattern in each.source_patterns), None)
        patterns = rule.target_patterns if rule else [name]
        names = (name.replace(patterns[0], each) for each in patterns)
        return [each for each in names if each in self._state]
