"""Mixture-of-experts layers on `grouped_gemm`."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_fp8 import ops
from torch_fp8.nn import functional
from torch_fp8.nn.linear import Linear


class GroupedLinear(Linear):
    """A frozen weight of [groups, out, in], and a bias of [groups, out]."""

    def _quantized(self, weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if self.recipe.weight.block_rows is not None:
            return super()._quantized(weight, dtype)
        data, scale = ops.quantize(weight.detach().flatten(1), dtype, "row")  # One for each group.
        return data.view(weight.shape), scale[:, None]

    def forward(self, input: Tensor, offsets: Tensor) -> Tensor:  # type: ignore[override]
        """`offsets` holds the end of each group of the input's rows."""
        return functional.linear(self.as_rows(input), self.frozen, self.bias, offsets)

    def extra_repr(self) -> str:
        return f"groups={len(self.weight)}, {super().extra_repr()}"


def is_experts(module: Module) -> bool:
    """Whether it follows the interface that the experts of Hugging Face's models share."""
    return (
        hasattr(module, "is_transposed")
        and hasattr(module, "_apply_gate")
        and isinstance(getattr(module, "down_proj", None), Tensor)
        and not getattr(module, "has_post_expert_norm", False)
    )


def weights_of(source: Any) -> dict[str, Tensor]:
    """The two weights of wide experts by name, each as [groups, out, in]."""
    names = ("gate_up_proj" if getattr(source, "has_gate", True) else "up_proj", "down_proj")
    weights = {name: getattr(source, name) for name in names}
    return {name: weight.mT if source.is_transposed else weight for name, weight in weights.items()}


class Experts(Module):
    """Sorts tokens by expert, and runs each of the two projections in one launch. The host never
    reads the routing, so a graph can capture it."""

    down_proj: GroupedLinear

    def __init__(self, source: Module, projections: dict[str, GroupedLinear]) -> None:
        """`source` is the layer that this replaces, and supplies the activation."""
        super().__init__()
        for name, projection in projections.items():
            self.add_module(name, projection)
        self.has_gate, self.num_experts = "gate_up_proj" in projections, len(self.down_proj.weight)
        gating = copy.copy(source)
        gating._parameters = {}
        self._gating: tuple[Any] = (gating,)  # The tuple keeps it out of the tree of modules.
        self.train(source.training)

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
        experts, order = top_k_index.flatten().sort(stable=True)
        # A token whose expert is on another rank has an index past the last, and gets zeros.
        each = torch.arange(self.num_experts, device=experts.device, dtype=experts.dtype)
        offsets = torch.searchsorted(experts, each, right=True)
        rows = hidden_states[order // top_k_index.shape[-1]]

        (gating,) = self._gating
        if self.has_gate:
            rows = gating._apply_gate(self.get_submodule("gate_up_proj")(rows, offsets))
        else:
            rows = gating.act_fn(self.get_submodule("up_proj")(rows, offsets))
        rows = self.down_proj(rows, offsets)

        unsorted = torch.empty_like(rows).index_copy(0, order, rows)
        weighted = unsorted.unflatten(0, top_k_index.shape) * top_k_weights[..., None]
        return weighted.sum(1).to(hidden_states.dtype)
