"""Which of a model's layers `convert` replaces."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase

import torch
from torch.nn import Module

from torch_fp8.nn.conv import is_plain_conv2d
from torch_fp8.nn.experts import is_experts
from torch_fp8.nn.linear import is_conv1d

_HEAD_NAMES = ("lm_head", "classifier", "score", "qa_outputs", "head")
_ROUTER_NAMES = ("gate", "router", "shared_expert_gate")


def is_linear(layer: Module) -> bool:
    """A subclass may compute something else, or be read by its parent instead of called."""
    return type(layer) is torch.nn.Linear or is_conv1d(layer)


def _matching(model: Module, patterns: Iterable[str]) -> list[Module]:
    named = list(model.named_modules(remove_duplicate=False))
    modules = []
    for pattern in patterns:
        matches = [module for name, module in named if fnmatchcase(name, pattern)]
        if not matches:
            warnings.warn(
                f"skip pattern {pattern!r} matches no module. Patterns match whole dotted names, "
                f"so try '*{pattern}*'.",
                stacklevel=4,
            )
        modules += matches
    return modules


def _output_heads(model: Module) -> list[Module]:
    heads = [child for name, child in model.named_children() if name in _HEAD_NAMES]
    heads += [each for name, each in model.named_modules() if name.rpartition(".")[2] == "lm_head"]
    if (getter := getattr(model, "get_output_embeddings", None)) and (head := getter()) is not None:
        heads.append(head)
    return heads


def _always_wide(model: Module) -> list[Module]:
    """Routers, where a small error picks another expert, and the layers that a Hugging Face model
    lists as needing range, whose weight's type it reads."""
    names = getattr(model, "_keep_in_fp32_modules", None) or ()
    kept = [module for name, module in model.named_modules() if name.rpartition(".")[2] in names]
    for parent in model.modules():
        if hasattr(parent, "experts"):
            kept += [child for name, child in parent.named_children() if name in _ROUTER_NAMES]
    return kept


def layers_to_convert(
    model: Module,
    skip: str | Iterable[str] | None = None,
    experts: bool = True,
    convolutions: bool = False,
) -> list[list[Module]]:
    """Grouped by the weight that they share. A weight tied to anything else stays as it is."""
    patterns = [skip] if isinstance(skip, str) else skip
    left = _output_heads(model) if patterns is None else _matching(model, patterns)
    skipped = {inner for module in left + _always_wide(model) for inner in module.modules()}
    owners = defaultdict(list)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owners[id(parameter)].append(module)
    groups = {}
    for layer in model.modules():
        if is_linear(layer) or (convolutions and is_plain_conv2d(layer)):
            groups[id(layer.weight)] = owners[id(layer.weight)]
        elif experts and is_experts(layer):
            groups[id(layer)] = [layer]
    return [
        layers
        for layers in groups.values()
        if len({type(layer) for layer in layers}) == 1 and skipped.isdisjoint(layers)
    ]
