"""Joins experts that a checkpoint has one by one, where transformers has no rule for it."""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from torch_fp8.checkpoints.hugging_face import Names
from torch_fp8.checkpoints.tensors import Lazy
from torch_fp8.nn import blocks
from torch_fp8.nn.experts import stacks_of
from torch_fp8.nn.scaled_tensor import ScaledTensor

_KEY = re.compile(r"(.+)\.(\d+)\.(w[123]|(?:gate|up|gate_up|down)_proj)\.(weight|bias)")
_USUAL = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


def owner(names: Names, key: str) -> str | None:
    """The model's layer of experts, if this is one expert's tensor that only `join` can place."""
    if not (match := _KEY.fullmatch(key)) or names.targets(key):
        return None
    return next((name.rpartition(".")[0] for name in names.targets(f"{match[1]}.down_proj")), None)


def _alternating(joined: Tensor) -> Tensor:
    """From the gate's rows above the up rows, to gpt-oss's order."""
    order = torch.arange(len(joined)).view(2, -1).t().flatten()
    if not isinstance(joined, ScaledTensor):
        return joined[order]
    frozen = blocks.picked(joined.frozen._replace(scale=blocks.row_scales(joined.frozen)), order)
    return ScaledTensor.from_quantized(frozen, joined.scaling, joined.dtype)


def _stacked(experts: list[list[Lazy]], alternates: bool, transposed: bool) -> Lazy:
    def read() -> Tensor:
        joined = [torch.cat([part.read() for part in parts]) for parts in experts]
        stack = torch.stack([_alternating(each) if alternates else each for each in joined])
        return stack.mT.contiguous() if transposed else stack

    return Lazy(read, experts[0][0].is_quantized)


def join(model: Any, names: Names, state: dict[str, Lazy]) -> None:
    """A tensor that has no place in the layer stays in `state`."""
    layers: dict[tuple[str, str], dict[tuple[int, str, str], str]] = defaultdict(dict)
    for key in state:
        if (name := owner(names, key)) and (match := _KEY.fullmatch(key)):
            prefix, index, part, kind = match.groups()
            layers[name, prefix][int(index), _USUAL.get(part, part), kind] = key
    for (name, prefix), keys in layers.items():
        if all(kind == "bias" for *_, kind in keys):
            continue  # transformers joins the weights. GPTQ's packers add biases of zeros.
        layer = model.get_submodule(name)
        for stack, transposed in stacks_of(layer).items():
            is_apart = stack == "gate_up_proj" and (0, stack, "weight") not in keys
            parts = ("gate_proj", "up_proj") if is_apart else (stack,)
            alternates = is_apart and not getattr(layer, "is_concatenated", True)
            for kind, target in (("weight", stack), ("bias", f"{stack}_bias")):
                if (expected := getattr(layer, target, None)) is None:
                    continue
                experts = [[(i, part, kind) for part in parts] for i in range(len(expected))]
                if absent := [place for each in experts for place in each if place not in keys]:
                    raise ValueError(
                        f"the checkpoint lacks {prefix}.{'.'.join(map(str, absent[0]))}"
                    )
                taken = [[state.pop(keys[place]) for place in each] for each in experts]
                state[f"{prefix}.{target}"] = _stacked(
                    taken, alternates, transposed and kind == "weight"
                )


def split_llama4(model: Any, state: dict[str, Tensor]) -> None:
    """transformers reads these experts from compressed-tensors' format as linear layers."""
    for name, layer in model.named_modules():
        if type(layer).__name__ == "Llama4TextExperts":
            gate, up = state.pop(f"{name}.gate_up_proj").mT.chunk(2, 1)
            down = state.pop(f"{name}.down_proj").mT
            for part, stack in (("gate_proj", gate), ("up_proj", up), ("down_proj", down)):
                state.update({f"{name}.{i}.{part}.weight": each for i, each in enumerate(stack)})
