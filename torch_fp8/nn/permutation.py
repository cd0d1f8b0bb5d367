"""Tokens to their experts' rows and back, for training. Each direction is the other's gradient.

Through `Routes`, autograd would scatter with a sort, and weigh in fp32 copies.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from torch_fp8.routes import Routes


def _sum_by_token(rows: Tensor, places: Tensor, weights: Tensor | None = None) -> Tensor:
    if places.numel() == 0 or rows.numel() == 0:
        return rows.new_zeros(len(places), rows.shape[1])
    return embedding_bag(places, rows, mode="sum", per_sample_weights=weights)


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _sum_by_token(grad, *ctx.saved_tensors), None, None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weights: Tensor, slots: Tensor, tokens: Tensor, places: Tensor
    ) -> Tensor:
        kept = rows if ctx.needs_input_grad[1] else None
        ctx.save_for_backward(kept, weights, slots, tokens, places)
        return _sum_by_token(rows.detach(), places, weights.detach().to(rows.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights, slots, tokens, places = ctx.saved_tensors
        spread, grad_weights = grad.index_select(0, tokens), None
        if ctx.needs_input_grad[1]:
            # Products of fp16 could leave its range.
            factor = spread.float() if spread.dtype == torch.float16 else spread
            grad_weights = (factor * rows).sum(1, dtype=weights.dtype)[places]
        return spread * weights.flatten()[slots, None].to(grad.dtype), grad_weights, *[None] * 3


class Permutation:
    def __init__(self, routes: Routes) -> None:
        self.routes, shape = routes, routes.is_local.shape
        self.tokens = routes.slots // shape[1]  # Of each row.
        rows = torch.arange(len(routes.slots), device=routes.slots.device)
        self.places = rows.scatter(0, routes.slots, rows).view(shape)  # The row of each slot.

    def gather(self, x: Tensor) -> Tensor:
        return _Permute.apply(x, self.tokens, self.places)

    def combine(self, rows: Tensor, weights: Tensor) -> Tensor:
        """The weights are rounded to the rows' type. Rows with no local expert must be zeros."""
        weights = weights.where(self.routes.is_local, 0)
        return _Unpermute.apply(rows, weights, self.routes.slots, self.tokens, self.places)
