"""Swaps a model's linear layers for FP8 ones."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch.nn import Module

from torch_fp8.formats import HALF_DTYPES
from torch_fp8.nn.linear import Linear, check_options, is_conv1d

Model = TypeVar("Model", bound=Module)

_HEAD_NAMES = ("lm_head", "classifier", "score", "qa_outputs", "head")


def _is_convertible(layer: Module) -> bool:
    """A subclass may compute something else, or be read by its parent instead of called."""
    return type(layer) is torch.nn.Linear or is_conv1d(layer)


def _matching(model: Module, patterns: Iterable[str]) -> set[Module]:
    """The modules that the patterns name, and all inside them."""
    named = list(model.named_modules(remove_duplicate=False))
    modules: set[Module] = set()
    for pattern in patterns:
        matches = [module for name, module in named if fnmatchcase(name, pattern)]
        if not matches:
            warnings.warn(
                f"skip pattern {pattern!r} matches no module. Patterns match whole dotted names, "
                f"so try '*{pattern}*'.",
                stacklevel=3,
            )
        modules.update(inner for module in matches for inner in module.modules())
    return modules


def _output_heads(model: Module) -> set[Module]:
    heads = [child for name, child in model.named_children() if name in _HEAD_NAMES]
    for name, module in model.named_modules():
        if name.rpartition(".")[2] == "lm_head":
            heads.append(module)
    if (getter := getattr(model, "get_output_embeddings", None)) and (head := getter()) is not None:
        heads.append(head)
    return {inner for head in heads for inner in head.modules()}


def _kept_wide_by_model(model: Module) -> set[Module]:
    """Layers that Hugging Face models list as needing range, and whose weight's type they read."""
    names = getattr(model, "_keep_in_fp32_modules", None) or ()
    return {module for name, module in model.named_modules() if name.rpartition(".")[2] in names}


def _sharers(model: Module, skipped: set[Module]) -> list[list[Module]]:
    """The layers to convert, grouped by weight. A weight tied to anything else stays as it is."""
    owners = defaultdict(list)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owners[id(parameter)].append(module)
    groups = {
        id(layer.weight): owners[id(layer.weight)]
        for layer in model.modules()
        if _is_convertible(layer)
    }
    return [
        layers
        for layers in groups.values()
        if len({type(layer) for layer in layers}) == 1 and skipped.isdisjoint(layers)
    ]


def _disable_fused_paths(model: Module) -> None:
    """torch's encoder has a path that reads its layers' weights instead of calling them."""
    for module in model.modules():
        if isinstance(module, torch.nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, torch.nn.TransformerEncoder):
            module.use_nested_tensor = False


def convert(
    model: Model,
    scaling: str = "row",
    weight_only: bool = False,
    training: bool = False,
    skip: str | Iterable[str] | None = None,
) -> Model:
    """Replaces `torch.nn.Linear` and Conv1D layers in place, and returns the model.

    Args:
        scaling, weight_only, training: as for `nn.Linear`.
        skip: glob patterns of module names to leave alone. By default, the output head. A layer
            whose weight is tied to one that is not converted is also left, so that they stay tied.
    """
    check_options(scaling, weight_only, training)
    if _is_convertible(model):
        converted: Any = Linear.from_float(model, scaling, weight_only, training)
        return converted
    patterns = [skip] if isinstance(skip, str) else skip
    skipped = _output_heads(model) if patterns is None else _matching(model, patterns)
    groups = _sharers(model, skipped | _kept_wide_by_model(model))
    places = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        places[id(module)].append(name)
    for layer, *_ in groups:
        if (dtype := layer.get_parameter("weight").dtype) not in (*HALF_DTYPES, torch.float32):
            raise TypeError(
                f"{places[id(layer)][0]}.weight is {dtype}, but convert takes float32, bfloat16 "
                "and float16. The model is unchanged."
            )

    # Each wide weight is freed as soon as it is replaced, so memory use only falls.
    while groups:
        first = None
        for layer in groups.pop():
            replacement = Linear.from_float(layer, scaling, weight_only, training)
            first = first or replacement
            replacement.weight = first.weight
            for name in places[id(layer)]:
                model.set_submodule(name, replacement)
    _disable_fused_paths(model)
    return model
