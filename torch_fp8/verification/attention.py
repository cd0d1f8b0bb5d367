"""Checks of attention and of its paged cache. Each returns what is wrong, if anything."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_fp8 import attention_operators, attention_reference
from torch_fp8.devices import native_dtype
from torch_fp8.tuning.attention import BOUND

_HEADS, _KV_HEADS, _PAGES, _PAGE_SIZE = 2, 1, 9, 16


class Case(NamedTuple):
    size: int
    q_dtype: torch.dtype
    options: dict[str, Any]
    tokens: int = 20
    keys: int = 80


# There is a kernel for each size and type of q.
CASES = {
    "size 64, bf16": Case(64, torch.bfloat16, {"causal": True, "window": 37}),
    "size 64, fp16": Case(64, torch.float16, {"soft_cap": 2.0}),
    "size 128, bf16": Case(128, torch.bfloat16, {"causal": True}),
    "size 128, fp16": Case(128, torch.float16, {"key_starts": [5], "key_lengths": [71]}),
    "size 256, bf16": Case(256, torch.bfloat16, {"causal": True, "sinks": [3.0, -1.0]}),
    "size 256, fp16": Case(256, torch.float16, {"causal": True, "softmax_scale": 0.1}),
    "split keys": Case(64, torch.bfloat16, {"causal": True, "sinks": [6.0, 2.0]}, 1, 530),
}


class _Random:
    """Draws on the CPU, so that every device gets the same numbers."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(dtype)

    def scale(self, x: Tensor) -> Tensor:
        return torch.rand(*x.shape[:-1], 1, generator=self._generator) + 1


def _copied(arguments: dict[str, Any], device: torch.device) -> dict[str, Any]:
    return {
        k: x.to(device, copy=True) if isinstance(x, Tensor) else x for k, x in arguments.items()
    }


def _fault(
    operator: str, values: str, arguments: dict[str, Any], device: torch.device
) -> str | None:
    """The reference runs on the CPU, in float64."""
    arguments = arguments | {"out_dtype": torch.float32}
    result = getattr(attention_operators, operator)(**_copied(arguments, device)).cpu()
    reference = getattr(attention_reference, operator)
    magnitudes = reference(**arguments | {values: arguments[values].float().abs()})
    wrong = int((~((result - reference(**arguments)).abs() <= BOUND * magnitudes)).sum())
    return f"{wrong} of {result.numel()} wrong" if wrong else None


def check_attention(name: str, device: torch.device) -> str | None:
    (size, q_dtype, options, tokens, keys), random = CASES[name], _Random()
    q = random.normal(q_dtype, 1, _HEADS, tokens, size)
    k, v = (random.normal(native_dtype(device), 1, _KV_HEADS, keys, size) for _ in range(2))
    arguments = {"q": q, "k": k, "v": v}
    arguments |= {f"scale_{name}": random.scale(x) for name, x in arguments.items()}
    arguments |= {key: torch.tensor(x) if isinstance(x, list) else x for key, x in options.items()}
    return _fault("attention", "v", arguments, device)


def check_pages(device: torch.device) -> str | None:
    """One sequence is in prefill and one decodes, and the last token belongs to neither. The slots
    that they do not use hold NaN."""
    random, shape = _Random(), (_PAGES, _KV_HEADS, _PAGE_SIZE, 64)
    table, lengths = torch.tensor([[7, 2, 5, 0, 8], [3, 6, -1, -1, -1]]), torch.tensor([75, 19])
    arguments = {
        "q": random.normal(torch.bfloat16, 20, _HEADS, shape[-1]),
        "block_table": table.int(),
        "query_offsets": torch.tensor([18, 19]),
        "key_lengths": lengths,
    }
    for name, dtype in (("k", native_dtype(device)), ("v", torch.float8_e5m2)):
        cache = random.normal(torch.float32, *shape)
        scale = random.scale(cache)
        for x in (cache, scale):
            x[[1, 4]] = x[8, :, 75 % _PAGE_SIZE :] = x[6, :, 19 % _PAGE_SIZE :] = torch.nan
        arguments |= {f"{name}_cache": cache.to(dtype), f"scale_{name}": scale}
    return _fault("paged_attention", "v_cache", arguments, device)


def check_append(device: torch.device) -> str | None:
    """Keys get a scale for each row. Values have a static one, and some saturate. Every byte of the
    cache is compared, so a write to another slot shows."""
    random, heads, size = _Random(), 2, 80
    slots = torch.tensor([17, 0, -1, _PAGES * _PAGE_SIZE - 1, _PAGES * _PAGE_SIZE, 18, 95])
    expected = {"slots": slots, "scale_v": torch.tensor(2.0**-8)}
    for name in "kv":
        expected[name] = random.normal(torch.bfloat16, len(slots), heads, size)
        cache = random.normal(native_dtype(device), _PAGES, heads, _PAGE_SIZE, size)
        expected[f"{name}_cache"] = cache
    expected["k_cache_scale"] = random.scale(expected["k_cache"])
    result = _copied(expected, device)
    attention_operators.append_to_cache(**result)
    attention_reference.append_to_cache(**expected)
    for name in ("k_cache", "v_cache", "k_cache_scale"):
        differs = result[name].cpu().view(torch.uint8) != expected[name].view(torch.uint8)
        if wrong := int(differs.sum()):
            return f"{wrong} of {differs.numel()} bytes wrong in {name}"
    return None
