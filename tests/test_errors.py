"""Bad arguments get an error that says what came and what would fit."""

import re

import pytest
import torch
from oracle import BF16, E4M3, E5M2, E8M0, FP16, FP32

from torch_fp8 import cast, explain, gemm, gemm_list, grouped_gemm, quantize


def t(*shape, dtype=FP32):
    return torch.empty(shape, dtype=dtype)


A, B, WEIGHTS = t(8, 1024, dtype=E4M3), t(1024, 4096, dtype=E4M3), t(2, 1024, 16, dtype=E4M3)
ENDS = torch.tensor([4, 8])

CASES = {
    "alpha is 1e+60, but it must be within float32's range": lambda: gemm(A, B, alpha=1e60),
    "fp8::gemm: scale_b is [4096, 1], but b is [1024, 4096], so an fp32 scale needs 1 or 8 "
    "rows and 1, 32 or 4096 columns. For a weight's scale, pass scale.t().": lambda: gemm(
        A, B, None, t(4096, 1)
    ),
    "needs 1 or 8 rows and 1 or 8 columns. Blocks of 32 need a float8_e8m0fnu scale": lambda: gemm(
        A, B, t(8, 32)
    ),
    "an e8m0 scale needs 1 or 8 rows and 1, 8 or 32 columns": lambda: gemm(
        A, B, t(8, 1024, dtype=E8M0)
    ),
    "a 1-D scale needs 1 or 8 elements, one for each row": lambda: gemm(A, B, t(1024)),
    "scale_a is [3, 8, 1], but its leading dimensions must broadcast to []": lambda: gemm(
        A, B, t(3, 8, 1)
    ),
    "scale_a is float64, but a scale must be": lambda: gemm(A, B, t(1, dtype=torch.float64)),
    "b needs 1024 rows. For a weight w[N, K], pass w.t()": lambda: gemm(A, B.t()),
    "each needs at least 2 dimensions": lambda: gemm(A[0], B),
    "their leading dimensions do not broadcast": lambda: gemm(A.expand(3, -1, -1), WEIGHTS),
    "a is float32 and b is float8_e4m3fn": lambda: gemm(t(8, 1024), B),
    "a is float16 and b is bfloat16": lambda: gemm(t(1, 1, dtype=FP16), t(1, 1, dtype=BF16)),
    "a is int8 and b is float8_e4m3fn": lambda: gemm(t(8, 1024, dtype=torch.int8), B),
    "a is of an unsupported dtype": lambda: gemm(t(8, 1024, dtype=torch.complex64), B),
    "M, N and K may be at most 2000000000": lambda: gemm(A[:1].expand(2**31, -1), B),
    "bias is [8], but it must be [4096]": lambda: gemm(A, B, bias=t(8)),
    "bias is int32": lambda: gemm(A, B, bias=t(4096, dtype=torch.int32)),
    "addend is [2, 4096], but it must broadcast to the output, [8, 4096]": lambda: gemm(
        A, B, addend=t(2, 4096)
    ),
    "scale_out is [2], but it must have one element": lambda: gemm(A, B, scale_out=t(2)),
    "activation is 'tanh', but it must be none, relu": lambda: gemm(A, B, activation="tanh"),
    "the output would be int8": lambda: gemm(A, B, out_dtype=torch.int8),
    "out is [8, 8], but it must be [8, 4096]": lambda: gemm(A, B, out=t(8, 8)),
    "out is float32, but out_dtype is float16": lambda: gemm(A, B, out_dtype=FP16, out=t(8, 4096)),
    "out is expanded": lambda: gemm(A, B, out=t(4096).expand(8, -1)),
    "out overlaps b in memory": lambda: gemm(A, B, out=B[:8]),
    "the out overload needs out": lambda: torch.ops.fp8.gemm.out(A, B),
    "out of memory. DefaultCPUAllocator: can't allocate memory. Tried to allocate a": lambda: gemm(
        A[:1].expand(10**9, -1), B[:, :1].expand(-1, 10**9)
    ),
    "they must be [rows, K] and [G, K, N]": lambda: grouped_gemm(A[None], B, ENDS),
    "offsets is [3], but it must be [2]": lambda: grouped_gemm(A, WEIGHTS, torch.tensor([0, 4, 8])),
    "offsets is float32": lambda: grouped_gemm(A, WEIGHTS, t(2)),
    "scale_b is [2, 16], but it must have one element or 3 dimensions": lambda: grouped_gemm(
        A, WEIGHTS, ENDS, None, t(2, 16)
    ),
    "bias is [16], but it must be [2, 16]": lambda: grouped_gemm(A, WEIGHTS, ENDS, bias=t(16)),
    "have 2, 1, 2 and 2 items": lambda: gemm_list([A, A], [B]),
    "in problem 1, a is [8, 1024] and b is [4096, 1024]": lambda: gemm_list([A, A], [B, B.t()]),
    "out has 2 items, but a has 1": lambda: gemm_list([A], [B], out=[t(8, 4096), t(1)]),
    "fp8::cast: x is float32 and dtype is float16": lambda: cast(t(2), FP16),
    "a cast between FP8 types takes no scale": lambda: cast(A, E5M2, t(1)),
    "Pass scale[:, None] to scale rows": lambda: cast(A, FP32, t(8)),
    "needs 1 or 8 rows and 1, 8 or 1024 columns": lambda: cast(A, FP32, t(3, 3)),
    "seed is int32 [1], but it must be one int64": lambda: cast(
        t(2), E4M3, seed=t(1, dtype=torch.int32)
    ),
    "dtype is not an FP8 type": lambda: cast(A, FP32, seed=torch.tensor(1)),
    "fp8::quantize: x is float64": lambda: quantize(t(2, dtype=torch.float64)),
    "dtype is int16, but it must be float8_e4m3fn": lambda: quantize(t(2), torch.int16),
    "Block scaling is 1x128 for inputs": lambda: quantize(t(2), scaling="block"),
    "it must be positive and finite": lambda: quantize(t(2), max_value=0.0),
}


@pytest.mark.parametrize("message", CASES, ids=lambda message: message[:50])
def test_errors(message):
    with pytest.raises(RuntimeError, match=re.escape(message)):
        CASES[message]()


def test_a_failed_explanation_leaves_calls_working():
    with pytest.raises(RuntimeError):
        explain(A, B.t())
    ones = torch.ones(1, 16).to(E4M3)
    assert gemm(ones, ones.t()).item() == 16
