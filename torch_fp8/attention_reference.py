"""Attention in plain torch. This defines what its operators compute, and checks no arguments."""

from typing import Any

import torch
from torch import Tensor

from torch_fp8 import reference
from torch_fp8.formats import half_like


def _values(x: Tensor, scale: Tensor | None) -> Tensor:
    wide = x.to(torch.float64 if x.is_cpu else torch.float32)
    return wide if scale is None else (wide * scale).reshape(x.shape)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    exists: Tensor,
    causal: bool,
    softmax_scale: float | None,
    window: int | None,
    soft_cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """One sequence, of [heads, tokens, size]. `exists` says which of its keys count."""
    k, v = (x.where(exists[:, None], 0).repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale)
    scores = scores if soft_cap is None else soft_cap * (scores / soft_cap).tanh()
    tokens, keys = scores.shape[-2:]
    visible = exists.expand(tokens, keys)
    visible = visible.tril(keys - tokens) if causal else visible
    visible = visible if window is None else visible.triu(keys - tokens - window + 1)
    sink = scores.new_full((len(q),), -torch.inf) if sinks is None else sinks.to(scores.dtype)
    scores = torch.cat(
        [scores.where(visible, -torch.inf), sink[:, None, None].expand(-1, tokens, 1)], -1
    )
    weights = scores.softmax(-1)[..., :-1].where(visible, 0)
    return weights @ v.where(visible.any(0)[:, None], 0)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale_q: Tensor | None = None,
    scale_k: Tensor | None = None,
    scale_v: Tensor | None = None,
    causal: bool = False,
    softmax_scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    key_lengths: Tensor | None = None,
    key_starts: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    out = q.new_zeros(q.shape, dtype=out_dtype or half_like(q.dtype))
    q, k, v = _values(q, scale_q), _values(k, scale_k), _values(v, scale_v)
    softmax = (causal, softmax_scale, window, soft_cap, sinks)
    for i in range(len(q) if out.numel() else 0):
        seen = slice(None if key_lengths is None else max(int(key_lengths[i]), 0))
        keys, values = k[i, :, seen], v[i, :, seen]
        positions = torch.arange(keys.shape[1], device=q.device)
        exists = positions >= (0 if key_starts is None else key_starts[i])
        out[i] = _attend(q[i], keys, values, exists, *softmax)
    return out


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    query_offsets: Tensor,
    key_lengths: Tensor,
    scale_q: Tensor | None = None,
    scale_k: Tensor | None = None,
    scale_v: Tensor | None = None,
    causal: bool = True,
    softmax_scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    out = q.new_zeros(q.shape, dtype=out_dtype or half_like(q.dtype))
    q, k, v = _values(q, scale_q), _values(k_cache, scale_k), _values(v_cache, scale_v)
    softmax, ends = (causal, softmax_scale, window, soft_cap, sinks), query_offsets.tolist()
    for i, tokens in enumerate(map(slice, [0, *ends], ends) if out.numel() and len(k) else ()):
        pages, seen = block_table[i].clamp(0, len(k) - 1), slice(max(int(key_lengths[i]), 0))
        keys, values = (x[pages].transpose(0, 1).flatten(1, 2)[:, seen] for x in (k, v))
        exists = (pages == block_table[i]).repeat_interleave(k.shape[2])[seen]
        rows = _attend(q[tokens].transpose(0, 1), keys, values, exists, *softmax)
        out[tokens] = rows.transpose(0, 1)
    return out


def append_to_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    scale_k: Tensor | None = None,
    scale_v: Tensor | None = None,
    k_cache_scale: Tensor | None = None,
    v_cache_scale: Tensor | None = None,
) -> None:
    pages, heads, page_size, _ = k_cache.shape
    kept = (slots >= 0) & (slots < pages * page_size)
    places: Any = (slots[kept] // page_size, slice(None), slots[kept] % page_size)
    for x, cache, static, found in (
        (k, k_cache, scale_k, k_cache_scale),
        (v, v_cache, scale_v, v_cache_scale),
    ):
        if found is not None:
            codes, found[places] = reference.quantize(x[kept], cache.dtype)
        else:
            scale = 1 if static is None else static.expand(pages, heads, page_size, 1)[places]
            codes = reference.round_to(x[kept].float() / scale, cache.dtype)
        cache.view(torch.uint8)[places] = codes.view(torch.uint8)


def register() -> None:
    for function in (attention, paged_attention):
        into = reference._writing_to_out(function)
        torch.library.impl(f"fp8::{function.__name__}.out", ("cpu", "cuda"), into)
    for kernel in (attention, paged_attention, append_to_cache):
        torch.library.impl(f"fp8::{kernel.__name__}", ("cpu", "cuda"), kernel)
