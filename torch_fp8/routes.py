"""The routing of a layer of experts in plain torch."""

from typing import NamedTuple

import torch
from torch import Tensor


class Routes(NamedTuple):
    """Slots sorted by expert. A slot is one of a token's `top_k` choices."""

    slots: Tensor  # The slot of each row. Those that have no local expert come last.
    offsets: Tensor  # The end row of each expert.
    is_local: Tensor  # [tokens, top_k]

    @classmethod
    def of(cls, ids: Tensor, experts: int, expert_map: Tensor | None = None) -> "Routes":
        if expert_map is not None:
            padded = torch.nn.functional.pad(expert_map, (0, 1), value=-1)
            ids = padded[ids.clamp(-1, len(expert_map))]
        is_local = (ids >= 0) & (ids < experts)
        buckets, slots = ids.where(is_local, experts).flatten().sort(stable=True)
        each = torch.arange(experts, device=ids.device, dtype=ids.dtype)
        return cls(slots, torch.searchsorted(buckets, each, right=True), is_local)

    def gather(self, x: Tensor) -> Tensor:
        """Each row's token."""
        return x[self.slots // self.is_local.shape[1]]

    def combine(self, rows: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of each token's rows. Those that have no local expert must be zeros."""
        unsorted = torch.empty_like(rows).index_copy(0, self.slots, rows)
        terms = unsorted.view(*weights.shape, rows.shape[1])
        return (terms * weights.where(self.is_local, 0)[..., None]).sum(1)
