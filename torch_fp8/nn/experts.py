"""Mixture-of-experts layers on `moe` and `grouped_gemm`."""

import copy
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from torch_fp8.nn import expert_layers, functional
from torch_fp8.nn.linear import Linear


class GroupedLinear(Linear):
    """A frozen weight of [groups, out, in], and a bias of [groups, out]."""

    def forward(self, input: Tensor, offsets: Tensor) -> Tensor:  # type: ignore[override]
        """`offsets` holds the end of each group of the input's rows."""
        return functional.linear(functional.as_rows(input), self.frozen, self.bias, offsets)

    def extra_repr(self) -> str:
        return f"groups={len(self.weight)}, {super().extra_repr()}"


def _is_plain(layer: Module) -> bool:
    """Whether nothing would notice that it is not called."""
    is_hooked = layer._forward_hooks or layer._forward_pre_hooks or hasattr(layer, "_hf_hook")
    return type(layer) is GroupedLinear and not is_hooked


def is_experts(module: Module) -> bool:
    """Whether it follows the interface that the experts of Hugging Face's models share."""
    return (
        hasattr(module, "is_transposed")
        and hasattr(module, "_apply_gate")
        and isinstance(getattr(module, "down_proj", None), Tensor)
        and not getattr(module, "has_post_expert_norm", False)
        and len(stacks := stacks_of(module)) == 2
        and all(name.removesuffix("_bias") in stacks for name in module.state_dict(keep_vars=True))
    )


def stacks_of(module: Module) -> dict[str, bool]:
    """The weights of any layer of experts by name, and whether each is [groups, in, out]."""
    parameters = module.named_parameters(recurse=False)
    own = {name: p for name, p in parameters if not is_lazy(p) and p.dim() == 3}
    names = [name for name in ("gate_up_proj", "gate_proj", "up_proj", "down_proj") if name in own]
    if "down_proj" not in names[1:]:
        return {}
    if (transposed := getattr(module, "is_transposed", None)) is None:
        first, down = own[names[0]].shape, own["down_proj"].shape
        hidden = getattr(module, "hidden_size", None)
        is_joined = names[0] == "gate_up_proj"
        transposed = first[2] == 2 * down[1] if is_joined else down[1] != hidden == down[2]
    return dict.fromkeys(names, bool(transposed))


def weights_of(source: Module) -> dict[str, Tensor]:
    """The weights of wide experts by name, each as [groups, out, in]."""
    weights = {name: (getattr(source, name), flag) for name, flag in stacks_of(source).items()}
    return {name: weight.mT if flag else weight for name, (weight, flag) in weights.items()}


class Experts(Module):
    """A layer of experts. The host never reads the routing, so a graph can capture it."""

    down_proj: GroupedLinear
    gate: expert_layers.Gate | None = None  # If `moe` has the source's.

    def __init__(self, source: Module, projections: dict[str, GroupedLinear]) -> None:
        """`source` is the layer that this replaces, and supplies the activation."""
        super().__init__()
        for name, projection in projections.items():
            self.add_module(name, projection)
        self.has_gate, self.num_experts = "gate_up_proj" in projections, len(self.down_proj.weight)
        gating = copy.copy(source)
        gating._parameters = {}
        self._gating: tuple[Any] = (gating,)  # The tuple keeps it out of the tree of modules.
        self.gate = expert_layers.recognize_gate(gating, self.down_proj.in_features)
        self.train(source.training)

    @property
    def source(self) -> Any:
        """The layer that this replaces, without its parameters."""
        return self._gating[0]

    @classmethod
    def from_float(
        cls, source: Module, scaling: str = "row", weight_only: bool = False
    ) -> "Experts":
        projections = {
            name: GroupedLinear.from_weight(
                weight, getattr(source, f"{name}_bias", None), scaling, weight_only
            )
            for name, weight in weights_of(source).items()
        }
        return cls(source, projections)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """An index that is out of range, as for an expert on another rank, adds nothing."""
        up: Any = self.gate_up_proj if self.has_gate else self.up_proj
        down, routing = self.down_proj, (hidden_states, top_k_index, top_k_weights)
        if self.gate is not None and _is_plain(up) and _is_plain(down):
            parts: tuple[Any, Any, Any, Any] = (up.frozen, down.frozen, up.bias, down.bias)
            if expert_layers.can_fuse(*parts, *routing):
                return expert_layers.fused(*routing, *parts, self.gate)
        between = expert_layers.between(self.source)
        return expert_layers.by_projections(*routing, self.num_experts, up, between, down)
