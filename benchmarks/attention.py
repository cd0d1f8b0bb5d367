"""Attention on a GPU, beside cuDNN's in bf16: decoding on an FP8 cache, and causal prefill."""

import statistics

import torch
from layers import GPU, Row
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_fp8 import devices
from torch_fp8.bench import measure
from torch_fp8.cli.common import print_table
from torch_fp8.tuning.attention import AttentionOperands
from torch_fp8.tuning.problem import Problem

# ROCm has no cuDNN.
PEER = SDPBackend.FLASH_ATTENTION if torch.version.hip else SDPBackend.CUDNN_ATTENTION
# The heads of queries, and of keys.
MODELS = {"Llama 3 8B": (32, 8), "Qwen2.5 7B": (28, 4), "Llama 3 70B": (64, 8)}
# The sequences, the queries and the keys of each, and the scaling of keys and values.
WORK = {
    "decode, batched": [(32, 1, 4096, "row"), (128, 1, 2048, "row")],
    "decode, one long sequence": [(1, 1, 32768, "row"), (1, 1, 131072, "row")],
    "causal prefill": [(1, 8192, 8192, "row")],
    "causal prefill, tensor scales": [(1, 8192, 8192, "tensor")],
}


def row_of(model: str, sequences: int, queries: int, keys: int, scaling: str) -> Row:
    (heads, kv_heads), fp8 = MODELS[model], devices.target_of(GPU).native_type
    name = f"{model}, {sequences} x {queries} queries, {keys} keys"
    problem = Problem(
        sequences, keys, 128, "bf16", fp8, scaling=scaling, queries=queries, causal=True
    )
    operands = AttentionOperands.make(problem._replace(heads=heads, kv_heads=kv_heads), GPU)
    error_of = operands.checker()
    # PyTorch states no bound of its own.
    if error_of(operands.run_poisoned()) > 1 or error_of(operands.bf16_call()()) > 4:
        raise RuntimeError(f"our result or the peer's for {name} is wrong")
    (result,) = measure.measure(operands, measure.Settings(verify=False))
    return name, result.time_us, result.peer_us["bf16"], result.ratio("bf16") or 0


if __name__ == "__main__":
    print(f"{devices.describe(GPU)}, torch {torch.__version__}, beside {PEER.name} in bf16")
    for work, shapes in WORK.items():
        with torch.inference_mode(), sdpa_kernel(PEER):
            rows = [row_of(model, *shape) for model in MODELS for shape in shapes]
        print_table([work, "ours, us", "peer, us", "ratio"], rows)
        print(f"{work}: mean ratio {statistics.geometric_mean(row[3] for row in rows):.2f}")
