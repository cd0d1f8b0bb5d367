"""Attention in plain torch, for what the operator cannot express. It passes gradients."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_fp8.integrations.transformers_attention.states import Fp8States

# A cache is widened so many keys at a time.
BLOCK_KEYS = 256


def attend_in_blocks(
    q: Tensor,
    k: Tensor | Fp8States,
    v: Tensor | Fp8States,
    masks: list[Tensor],
    softmax_scale: float,
    soft_cap: float | None,
    sinks: Tensor | None,
    dropout: float,
) -> Tensor:
    """An online softmax. Each of `masks` broadcasts to the scores, and is added to them or, if it
    is boolean, says which count. `sinks` broadcasts to [batch, heads, tokens, 1]."""
    rows, wide = q.shape[:3], torch.promote_types(q.dtype, torch.float32)
    masks = [mask.expand(*rows, k.shape[2]) for mask in masks]
    queries = q.to(wide) * softmax_scale

    def block_of(x: Tensor | Fp8States, keys: slice) -> Tensor:
        return (x.widened(keys) if isinstance(x, Fp8States) else x[:, :, keys]).to(wide)

    def multiply(a: Tensor, b: Tensor) -> Tensor:
        """The heads of `a` that share one of `b` are rows of one product."""
        return (a.reshape(len(a), b.shape[1], -1, a.shape[-1]) @ b).view(*rows, -1)

    sinks = queries.new_tensor(-torch.inf) if sinks is None else sinks.to(wide)
    largest = sinks.detach().clamp(min=torch.finfo(wide).min).expand(*rows, 1)
    total, out = (sinks - largest).exp(), queries.new_zeros(*rows, v.shape[-1])
    with torch.autocast(q.device.type, enabled=False):
        for first in range(0, k.shape[2], BLOCK_KEYS):
            keys = slice(first, first + BLOCK_KEYS)
            scores = multiply(queries, block_of(k, keys).mT)
            if soft_cap is not None:
                scores = soft_cap * (scores / soft_cap).tanh()
            for part in (mask[..., keys] for mask in masks):
                is_added = part.is_floating_point()
                scores = scores + part if is_added else scores.where(part, -torch.inf)
            before, largest = largest, largest.maximum(scores.detach().amax(-1, keepdim=True))
            weights, decay = (scores - largest).exp(), (before - largest).exp()
            total = total * decay + weights.sum(-1, keepdim=True)
            out = out * decay + multiply(F.dropout(weights, dropout), block_of(v, keys))
    return (out / total.where(total != 0, 1)).to(q.dtype)
