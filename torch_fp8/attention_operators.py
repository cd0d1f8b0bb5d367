"""Attention on FP8 keys and values, and a paged cache for them. None offers a gradient."""

import torch
from torch import Tensor

from torch_fp8.ops import _call, _call_into, _ops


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
    out: Tensor | None = None,
) -> Tensor:
    """softmax(softmax_scale * q @ k.mT) @ v, with the shape of q. A query that sees no key gives
    zeros.

    `softmax_scale` times `scale_q`, and times `scale_k`, must fit fp32, and so must 1024 times the
    sum of a sequence's values. A weight below 2^-126 of its row's largest may count as zero.

    Tensors whose rows are not contiguous, or do not start on 16 bytes, are first copied. On sm_90,
    a long prefill widens its keys and values into a workspace of up to 64 MiB.

    Args:
        q: [batch, heads, tokens, size] in bf16, fp16 or FP8. size is a multiple of 16 up to 256.
        k, v: [batch, kv_heads, keys, size] in FP8. Consecutive heads of q share each of theirs.
        scale_q, scale_k, scale_v: broadcast to their tensor, with a last size of 1.
        causal: the last query stands at the last key, and none sees a later one.
        softmax_scale: by default 1 / sqrt(size).
        window: with `causal`, a query sees only so many keys, its own among them.
        soft_cap: a score becomes soft_cap * tanh(score / soft_cap).
        sinks: [heads]. Each is one more score, whose value is zero.
        key_lengths, key_starts: [batch]. A sequence has only the keys from its start up to its
            length. A length beyond the keys that there is room for counts as that many.
        out_dtype: bf16, fp16 or fp32. The default is the type of a 16-bit q, or else bf16.
        out: receives the result, which is otherwise allocated. It shares no memory with the other
            arguments. Unless its rows are contiguous and start on two elements, it takes a copy.
    """
    softmax = (causal, softmax_scale, window, soft_cap, sinks)
    rest = (key_lengths, key_starts, out_dtype)
    return _call_into(out, _ops.attention, (q, k, v, scale_q, scale_k, scale_v, *softmax, *rest))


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
    out: Tensor | None = None,
) -> Tensor:
    """`attention` for sequences whose queries follow each other, and whose keys lie in pages.

    Args:
        q: [tokens, heads, size].
        k_cache, v_cache: [pages, kv_heads, page_size, size], where page_size is a multiple of 8.
        block_table: [sequences, pages of each]. The keys of a page that is out of range are masked.
        query_offsets: [sequences]: the end token of each. Tokens past the last give zeros. Offsets
            that fall give unspecified rows, but touch no other memory.
        key_lengths: [sequences], counting the keys of the queries themselves.
    """
    operands = (q, k_cache, v_cache, block_table, query_offsets, key_lengths)
    softmax = (causal, softmax_scale, window, soft_cap, sinks)
    scales = (scale_q, scale_k, scale_v)
    return _call_into(out, _ops.paged_attention, (*operands, *scales, *softmax, out_dtype))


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
    """Quantises new keys and values into a cache of `paged_attention`.

    Args:
        k, v: [tokens, kv_heads, size] in bf16, fp16 or fp32.
        slots: [tokens]: page * page_size + row, all different. One that is out of range is skipped.
        scale_k, scale_v: static scales, which broadcast to the cache. Overflow saturates.
        k_cache_scale, v_cache_scale: in their place, fp32 [pages, kv_heads, page_size, 1], which
            receive a scale for each new row.
    """
    scales = (scale_k, scale_v, k_cache_scale, v_cache_scale)
    _call(_ops.append_to_cache.default, k, v, k_cache, v_cache, slots, *scales)
