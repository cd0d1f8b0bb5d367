"""Checks of `conv` and the pools, over windows of each shape. Each returns what is wrong."""

import itertools
from typing import Any

import torch

from torch_fp8 import window_operators, window_reference
from torch_fp8.devices import native_dtype
from torch_fp8.formats import FP8_DTYPES, NAMES
from torch_fp8.verification.samples import is_same

# The sizes of x and of the weight, and the options.
CONVOLUTIONS: dict[str, tuple[tuple[int, ...], tuple[int, ...], dict[str, Any]]] = {
    "1-D": ((2, 48, 70), (24, 48, 5), {"padding": [4], "dilation": [3]}),
    "2-D": ((3, 3, 13, 11), (40, 3, 3, 4), {"stride": [2, 1], "padding": [1, 2]}),
    "depthwise": ((2, 72, 9, 8), (72, 1, 3, 3), {"padding": [1], "groups": 72}),
    "3-D": ((2, 40, 4, 5, 6), (16, 20, 2, 3, 2), {"padding": [1, 1, 0], "groups": 2}),
}


def check_conv(name: str, device: torch.device) -> str | None:
    """No term is negative, so that the sums are exact on gfx11 too."""
    of_x, of_weight, options = CONVOLUTIONS[name]
    generator, dtype = torch.Generator().manual_seed(0), native_dtype(device)
    operands: list[Any] = [
        torch.randint(3, of, generator=generator).to(dtype) for of in (of_x, of_weight)
    ]
    for first, *others in (of_x, of_weight):
        sizes = (first, *[1] * len(others))
        operands.append(torch.randint(3, sizes, generator=generator).float().exp2())
    options = options | {"out_dtype": torch.float32}
    result = window_operators.conv(*[each.to(device) for each in operands], **options)
    return None if is_same(result, window_reference.conv(*operands, **options)) else "wrong results"


def check_pool(name: str, device: torch.device) -> str | None:
    generator = torch.Generator().manual_seed(0)
    for dtype, channels in itertools.product(FP8_DTYPES, [16, 5]):
        x = torch.randint(-8, 9, (2, channels, 7, 9), generator=generator).float()
        x[0, 0, 1, 1] = torch.nan
        x, window = x.to(dtype), ([3, 4], [2], [1])
        result = getattr(window_operators, name)(x.to(device), *window)
        if not is_same(result, getattr(window_reference, name)(x, *window)):
            return f"wrong for {channels} channels of {NAMES[dtype]}"
    return None
