"""Which of a model's weights are quantised, and why the others stay wide."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from torch_fp8.four_bit import GROUPS, LEAST_GROUP
from torch_fp8.nn import conv, experts
from torch_fp8.nn.gated_mlp import GatedMLP
from torch_fp8.nn.linear import is_conv1d

Skip = str | Iterable[str] | None

RAGGED = f"4-bit weights need a multiple of {LEAST_GROUP} input features"

_HEAD_NAMES = ("lm_head", "classifier", "score", "qa_outputs", "head")
_ROUTER_NAMES = ("gate", "router", "shared_expert_gate")


class Weight(NamedTuple):
    """A weight, under each of the names that the model has for it."""

    names: list[str]
    transposed: bool

    def owners(self, model: Module) -> list[tuple[Module, str]]:
        places = (name.rpartition(".") for name in self.names)
        return [(model.get_submodule(parent), attribute) for parent, _, attribute in places]


class Plan(NamedTuple):
    weights: list[Weight]
    reasons: dict[str, str]  # Why each other parameter stays as it is.


def is_linear(layer: Module) -> bool:
    """A subclass may compute something else, or be read by its parent instead of called."""
    return type(layer) is torch.nn.Linear or is_conv1d(layer)


def _matching(model: Module, patterns: Iterable[str]) -> Iterator[Module]:
    named = list(model.named_modules(remove_duplicate=False))
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip holds a {type(pattern).__name__}, but it takes modules' names.")
        matches = [module for name, module in named if fnmatchcase(name, pattern)]
        if not matches:
            warnings.warn(
                f"skip pattern {pattern!r} matches no module. Patterns match whole dotted names, "
                f"so try '*{pattern}*'.",
                stacklevel=5,
            )
        yield from matches


def _wrapped_models(module: Module) -> Iterator[Module]:
    """What torch.compile wraps, and the outermost Hugging Face models in any other wrapper."""
    if hasattr(type(module), "get_output_embeddings"):
        return
    for name, child in module.named_children():
        is_model = name == "_orig_mod" or hasattr(type(child), "get_output_embeddings")
        yield from [child] if is_model else _wrapped_models(child)


def _output_heads(model: Module) -> Iterator[Module]:
    for inner in _wrapped_models(model):
        yield from _output_heads(inner)
    yield from (child for name, child in model.named_children() if name in _HEAD_NAMES)
    yield from (each for name, each in model.named_modules() if name.endswith(".lm_head"))
    if (getter := getattr(model, "get_output_embeddings", None)) and (head := getter()) is not None:
        yield from head if isinstance(head, list | tuple) else [head]


def _kept_in_fp32(owner: Module) -> Iterator[Module]:
    """The layers that a Hugging Face model lists as needing range. A name may have dots."""
    listed = [
        f".{name}."
        for field in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
        for name in getattr(owner, field, None) or ()
    ]
    for name, module in owner.named_modules() if listed else ():
        if any(each in f".{name}.weight." for each in listed):
            yield module


def _left_alone(model: Module, skip: Skip) -> dict[Module, str]:
    patterns = [skip] if isinstance(skip, str) else skip
    if patterns is None:
        left = dict.fromkeys(_output_heads(model), "the output head")
    else:
        left = dict.fromkeys(_matching(model, patterns), "named in skip")
    for module in model.modules():
        left |= dict.fromkeys(_kept_in_fp32(module), "the model keeps it in fp32")
        if isinstance(module, conv.Conv | GatedMLP):
            left[module] = "already converted"
        for name, child in module.named_children():
            if name in _ROUTER_NAMES and hasattr(module, "experts"):
                left[child] = "a router, where a small error picks another expert"
            elif name in getattr(module, "adapter_layer_names", ()):
                left[child] = "an adapter"
    return {inner: reason for module, reason in left.items() for inner in module.modules()}


def matrices_of(module: Module) -> dict[str, bool]:
    """The parameters that a module multiplies its input by, and whether each is [..., in, out]."""
    if isinstance(module, torch.nn.Linear) or is_conv1d(module):
        return {"weight": is_conv1d(module)}
    return experts.stacks_of(module)


def _other_kind(module: Module) -> str:
    if isinstance(module, torch.nn.Embedding):
        return "an embedding"
    if isinstance(module, torch.nn.modules.conv._ConvNd):
        return "a convolution"
    if matrices_of(module):
        return "no product takes it as its weight"
    return f"{type(module).__name__} is neither a linear layer nor a known kind of experts"


def plan(
    model: Module, skip: Skip = None, convolutions: bool = False, scaling: str = "row"
) -> Plan:
    """A weight that is tied to one that stays wide stays wide too, so that they stay tied."""
    left = _left_alone(model, skip)
    # While transformers loads a model, its ties are only declared.
    declared = getattr(model, "all_tied_weights_keys", None) or {}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    uses: dict[Tensor, dict[str, bool | str]] = defaultdict(dict)
    for prefix, module in model.named_modules(remove_duplicate=False):
        is_convolution = convolutions and type(module) in conv.KINDS
        matrices = {"weight": False} if is_convolution else matrices_of(module)
        for name, parameter in module.named_parameters(prefix, False, remove_duplicate=False):
            if is_lazy(parameter):
                continue
            use = matrices.get(name.rpartition(".")[2], _other_kind(module))
            if isinstance(use, bool) and scaling in GROUPS:
                use = RAGGED if parameter.shape[-2 if use else -1] % LEAST_GROUP else use
            shared = parameters.get(declared.get(name, ""), parameter)
            key = shared if parameter.is_meta else parameter
            uses[key][name] = left.get(module, use if parameter.numel() else "empty")
    result = Plan([], {})
    for by_name in uses.values():
        first, *others = set(by_name.values())
        if not others and isinstance(first, bool):
            result.weights.append(Weight(list(by_name), first))
            continue
        tied = "tied to a weight that is used in another way"
        result.reasons.update(
            {n: use if isinstance(use, str) else tied for n, use in by_name.items()}
        )
    return result


def layers_to_convert(model: Module) -> list[list[Module]]:
    """The linear layers and experts that `convert` takes, grouped by their shared weight."""
    groups: dict[Module, list[Module]] = {}
    for weight in plan(model).weights:
        layers = list(dict.fromkeys(module for module, _ in weight.owners(model)))
        first = layers[0]
        if len({type(layer) for layer in layers}) == 1 and (
            is_linear(first) or (experts.is_experts(first) and not layers[1:])
        ):
            groups[first] = layers
    return list(groups.values())
