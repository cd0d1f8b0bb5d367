"""Attention on a GPU, beside cuDNN's in bf16: decoding on an FP8 cache, and causal prefill."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from layers import GPU, Row, compare, random
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_fp8
from torch_fp8 import attention_reference, devices
from torch_fp8.cli.common import print_table
from torch_fp8.tuning import timing

# ROCm has no cuDNN.
PEER = SDPBackend.FLASH_ATTENTION if torch.version.hip else SDPBackend.CUDNN_ATTENTION
SIZE, CHECKED_TOKENS = 128, 32
# The heads of queries, and of keys.
MODELS = {"Llama 3 8B": (32, 8), "Qwen2.5 7B": (28, 4), "Llama 3 70B": (64, 8)}


class Shape(NamedTuple):
    batch: int
    tokens: int
    keys: int


WORK = {
    "decode, batched": [Shape(32, 1, 4096), Shape(128, 1, 2048)],
    "decode, one long sequence": [Shape(1, 1, 32768), Shape(1, 1, 131072)],
    "causal prefill": [Shape(1, 8192, 8192)],
}


def check(name: str, result: Tensor, q: Tensor, k: Tensor, v: Tensor, *scales: Tensor) -> None:
    """The reference writes out its scores, so it takes only the last queries of one sequence."""
    last = (slice(-1, None), slice(None), slice(-CHECKED_TOKENS, None))
    scale_k, scale_v = [scale[-1:] for scale in scales] or (None, None)
    expected = attention_reference.attention(
        q[last], k[-1:], v[-1:], None, scale_k, scale_v, causal=True, out_dtype=torch.float32
    )
    if not ((result[last] - expected).norm(dim=-1) <= 0.02 * expected.norm(dim=-1)).all():
        raise RuntimeError(f"{name} is wrong")


def measure(model: str, shape: Shape) -> Row:
    """Calls take turns with copies of the cache, so that none finds its keys in L2."""
    (heads, kv_heads), (batch, tokens, keys) = MODELS[model], shape
    name, q = (
        f"{model}, {batch} x {tokens} queries, {keys} keys",
        random(batch, heads, tokens, SIZE),
    )
    ours: list[Callable[[], Tensor]] = []
    peer: list[Callable[[], Tensor]] = []
    for _ in range(max(timing.copies_to_leave_cache(2 * batch * kv_heads * keys * SIZE, GPU), 2)):
        wide_k, wide_v = (random(batch, kv_heads, keys, SIZE) for _ in range(2))
        (k, scale_k), (v, scale_v) = torch_fp8.quantize(wide_k), torch_fp8.quantize(wide_v)
        ours.append(partial(torch_fp8.attention, q, k, v, None, scale_k, scale_v, causal=True))
        # torch's causal mask starts at the first key, so a single query must have none.
        attend = partial(F.scaled_dot_product_attention, is_causal=tokens > 1, enable_gqa=True)
        peer.append(partial(attend, q, wide_k, wide_v))
    check(f"our result for {name}", ours[-1](), q, k, v, scale_k, scale_v)
    check(f"the peer's result for {name}", peer[-1](), q, wide_k, wide_v)
    return compare(name, ours, peer)


if __name__ == "__main__":
    print(f"{devices.describe(GPU)}, torch {torch.__version__}, beside {PEER.name} in bf16")
    torch.manual_seed(0)
    for work, shapes in WORK.items():
        with torch.inference_mode(), sdpa_kernel(PEER):
            rows = [measure(model, shape) for model in MODELS for shape in shapes]
        print_table([work, "ours, us", "peer, us", "ratio"], rows)
        print(f"{work}: mean ratio {statistics.geometric_mean(row[3] for row in rows):.2f}")
