"""The attention function that transformers calls: the operator where it fits, or the fallback."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_fp8.attention_operators import attention
from torch_fp8.formats import half_like
from torch_fp8.integrations.transformers_attention.fallback import attend_in_blocks
from torch_fp8.integrations.transformers_attention.masks import LazyMask, Pattern
from torch_fp8.integrations.transformers_attention.states import Fp8States

_HEAD_SIZES = range(16, 257, 16)
# These choose a query's keys, in forms that only other kernels read. A mask says the same as the
# second kind, so those are refused only if there is none.
_REFUSED, _REFUSED_WITHOUT_MASK = ("block_indices",), ("cu_seq_lens_q", "indices")


def _check(key: Any, mask: Any, options: dict[str, Any]) -> None:
    names = _REFUSED + _REFUSED_WITHOUT_MASK * (mask is None)
    refused = [name for name in names if options.get(name) is not None]
    refused += ["output_attentions"] * bool(options.get("output_attentions"))
    if refused:
        raise ValueError(f'"torch_fp8" attention does not take {refused[0]}. Use "eager".')
    if isinstance(key, Tensor) and not key.is_floating_point():
        raise TypeError(
            f"the keys are {key.dtype}. A model that reads its cache's tensors itself needs one of "
            "transformers' own caches, not an Fp8Cache."
        )
    if mask is not None and not (
        mask.dim() == 4 and (mask.is_floating_point() or mask.dtype == torch.bool)
    ):
        raise ValueError(
            f"the attention mask is {mask.dtype} {list(mask.shape)}, but it must be boolean or "
            "additive, and [batch, heads, queries, keys]."
        )


def _implied_pattern(module: Module, queries: int, keys: int, options: dict[str, Any]) -> Pattern:
    """What a layer means when it passes no mask."""
    causal = options.get("is_causal")
    if not (getattr(module, "is_causal", False) if causal is None else causal):
        return Pattern(causal=False)
    if queries not in (1, keys):
        raise ValueError(f"{queries} causal queries need a mask to place them among {keys} keys.")
    return Pattern(causal=True, window=options.get("sliding_window"))


def _causal_mask(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    seen = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return seen if window is None else seen.triu(keys - queries - window + 1)


def _attend_in_fp8(
    q: Tensor, k: Fp8States, v: Fp8States, pattern: Pattern, **softmax: Any
) -> Tensor:
    attend = partial(
        attention,
        k=k.codes,
        v=v.codes,
        scale_k=k.scale,
        scale_v=v.scale,
        key_starts=pattern.key_starts,
        out_dtype=q.dtype,
        **softmax,
    )
    q = q.to(half_like(q.dtype))
    if not pattern.causal:
        return attend(q=q, key_lengths=pattern.key_lengths)
    # A length would move the diagonal, and no real query sees the padding to its right anyway.
    out = attend(q=q, causal=True, window=pattern.window)
    if pattern.key_lengths is not None:
        # A query in that padding sees all the real keys, and `generate` goes on from the last.
        count, keys = min(pattern.right_padding, q.shape[2]), k.shape[2]
        is_real = torch.arange(keys - count, keys, device=q.device) < pattern.key_lengths[:, None]
        padding = attend(q=q[:, :, -count:], key_lengths=pattern.key_lengths)
        out[:, :, -count:] = out[:, :, -count:].where(is_real[:, None, :, None], padding)
    return out


def attention_forward(
    module: Module,
    query: Tensor,
    key: Tensor | Fp8States,
    value: Tensor | Fp8States,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Returns [batch, tokens, heads, size], and no weights. `s_aux` is a sink for each head, and
    `sinks` one for each query."""
    _check(key, attention_mask, options)
    (batch, _, queries, size), keys = query.shape, key.shape[2]
    scaling = size**-0.5 if scaling is None else scaling
    pattern = None
    if attention_mask is None:
        pattern = _implied_pattern(module, queries, keys, options)
    elif isinstance(attention_mask, LazyMask) and attention_mask.is_untouched:
        fits = attention_mask.shape == (batch, 1, queries, keys)
        pattern = attention_mask.pattern if fits else None

    needs_gradient = torch.is_grad_enabled() and any(
        isinstance(x, Tensor) and x.requires_grad for x in (query, key, value, s_aux)
    )
    has_extras = dropout or sinks is not None or position_bias is not None
    has_kernel = size in _HEAD_SIZES and key.shape == value.shape and query.dtype != torch.float64
    if pattern and has_kernel and not has_extras and not needs_gradient:
        k, v = (x if isinstance(x, Fp8States) else Fp8States.of(x) for x in (key, value))
        softmax: Any = {"softmax_scale": scaling, "soft_cap": softcap, "sinks": s_aux}
        out = _attend_in_fp8(query, k, v, pattern, **softmax)
    else:
        if attention_mask is None and pattern and pattern.causal:
            attention_mask = _causal_mask(queries, keys, pattern.window, query.device)
        masks = [x for x in (position_bias, attention_mask) if x is not None]
        sinks = sinks if s_aux is None else s_aux.reshape(-1, 1, 1)
        out = attend_in_blocks(query, key, value, masks, scaling, softcap, sinks, dropout)
    return out.transpose(1, 2).contiguous(), None
