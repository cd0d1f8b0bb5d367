"""Split-K adds the splits' fp32 accumulators in a fixed order. A CPU library has no split."""

import oracle
import pytest
import torch
from conftest import GPU, SIMULATED
from forcing import forced
from oracle import FP32, assert_same_bits
from samples import normal

from torch_fp8 import explain, gemm
from torch_fp8.devices import target_of
from torch_fp8.formats import DTYPES

M, N = 8, 24

pytestmark = pytest.mark.parametrize("device", [*SIMULATED, GPU], indirect=True)


def one_product_per_split(splits, k, dtype, device):
    """Operands for which each split's accumulator holds one exact product, and those products.

    They are large and small in turn, so adding them in fp32 rounds, and only the order decides how.
    """
    a, weight = torch.zeros(M, k), torch.zeros(N, k)
    middles = (2 * torch.arange(splits) + 1) * k // (2 * splits)
    for x in (a, weight):
        shape = (len(x), splits)
        exponents = torch.randint(0, 2, shape) + torch.tensor([2, -8]).repeat(splits)[:splits]
        signs = torch.randint(0, 2, shape) * 2 - 1
        x[:, middles] = signs * torch.randint(8, 15, shape) * exponents.float().exp2()
    a, weight = (oracle.rounded(x.numpy(), dtype) for x in (a, weight))
    left, right = (oracle.exact(x)[:, middles].float().t() for x in (a, weight))
    return a.to(device), weight.to(device).t(), left[:, :, None] * right[:, None, :]


def assert_in_order(result, partials, config):
    """Unlike torch's sum, Python's adds from first to last."""
    rising, falling = sum(partials), sum(partials.flip(0))
    assert not torch.equal(falling, rising), "the data hides the order"
    assert torch.equal(result.cpu(), rising), f"{config} does not add its splits in the fixed order"


def check_split_k_order(device):
    """Every kernel that splits a product of the device's native type."""
    target, checked, splits = target_of(device), 0, 4
    for kernel in target.kernels:
        k = splits * max(kernel.tile[2], 128)
        a, b, partials = one_product_per_split(splits, k, DTYPES[target.native_type], device)
        arguments = (a, b, None, None, None, FP32)
        for config in explain(*arguments).candidates:
            if (config.kernel, config.split_k) == (kernel.name, splits):
                with forced(config):
                    assert_in_order(gemm(*arguments), partials, config)
                checked += 1
    assert checked, f"no kernel of {target.name} split K"


def test_splits_are_added_in_the_fixed_order(device):
    check_split_k_order(device)


def test_split_k_gives_the_same_bits_every_time(device):
    dtype = DTYPES[target_of(device).native_type]
    a, b = normal((4, 8192), dtype, device), normal((16, 8192), dtype, device).t()
    arguments = (a, b, None, None, None, FP32)
    candidates = explain(*arguments).candidates
    config = max(candidates, key=lambda each: (min(each.split_k, 8), -candidates[each]))
    assert config.split_k > 2  # Two terms give the same bits in either order.
    with forced(config):
        first = gemm(*arguments)
        # The simulator runs blocks in one order, so more runs there would show nothing more.
        for _ in range(50 if device.type == "cuda" else 2):
            assert_same_bits(gemm(*arguments), first)
