"""Operands for tests."""

import torch
from oracle import BF16, E2M1, E4M3, E8M0, FP16, FP32, INT4, rounded, unpacked

# The rows and the K that one scale covers. 0 is all of them.
COVERS = {"tensor": (0, 0), "row": (1, 0), "1x128": (1, 128), "128x128": (128, 128), "mx": (1, 32)}
COVERS |= {"128xK": (128, 0), "Rx128": (0, 128)}

# Ragged against every tile, with one of each size past the largest.
SHAPES = [(1, 1, 1), (1, 200, 400), (5, 33, 16), (17, 72, 1368), (67, 131, 259), (261, 264, 144)]


def integers(shape, dtype, device, largest=3):
    """Small enough that every sum is exact, even on a matrix unit with a short accumulator."""
    return rounded(torch.randint(-largest, largest + 1, shape).float().numpy(), dtype).to(device)


def normal(shape, dtype, device):
    values = torch.randn(shape) * (40 if dtype == torch.int8 else 1)
    return rounded(values.clamp(-127, 127).numpy(), dtype).to(device)


def scale_for(shape, cover, device, dtype=FP32, pow2=True):
    """A scale for an operand of [..., rows, K]."""
    if cover is None:
        return None
    sizes = [
        -(-d // each) if each else 1 for d, each in zip(shape[-2:], COVERS[cover], strict=True)
    ]
    sizes = (*shape[:-2], *sizes)
    dtype = E8M0 if cover == "mx" else dtype
    values = (
        torch.randint(-1, 2, sizes).float().exp2()
        if pow2 or dtype == E8M0
        else torch.rand(sizes) + 0.5
    )
    return rounded(values.numpy(), dtype).to(device)


# The type of the codes, that of the scales, and the size of a group.
FOUR_BIT = {
    "mxfp4": (E2M1, E8M0, 32),
    "nvfp4": (E2M1, E4M3, 16),
    "int4": (INT4, FP16, 128),
    "int4-bf16-32": (INT4, BF16, 32),
    "int4-fp32-64": (INT4, FP32, 64),
    "int4-zero-points": (INT4, torch.int32, 128),
}


def four_bit(shape, kind, half, device, pow2=True):
    """Random codes for a weight of [..., N, K], their scales, and the weight in `half`."""
    dtype, scale_type, group = FOUR_BIT[kind]
    *rows, k = shape
    data = torch.randint(256, (*rows, k // 2), dtype=torch.uint8).view(dtype)
    sizes = (*rows, -(-k // group))
    is_pow2 = pow2 or scale_type == E8M0
    signs = 1 - 2 * torch.randint(2, sizes)
    values = torch.randint(-1, 2, sizes).float().exp2()
    values = values if is_pow2 else values * signs * (1 + torch.rand(sizes))
    if scale_type == torch.int32:
        scale = values.view(torch.int32) // 16 * 16 + torch.randint(16, sizes, dtype=torch.int32)
    else:
        scale = rounded(values.numpy(), scale_type)
    return data.to(device), scale.to(device), unpacked(data, scale, group, half)


def transposed(x):
    return None if x is None else x.mT


def poisoned(shape, dtype, device):
    return rounded(torch.full(shape, torch.nan).numpy(), dtype).to(device)


def embedded(x, layout):
    """The values of `x` in another layout, with NaN all around them."""
    *leading, rows, columns = x.shape
    row_stride, column_stride, offset = {
        "rows": (columns, 1, 0),
        "columns": (1, rows, 0),
        "padded": ((columns + 31) // 16 * 16, 1, 16),
        "odd": (columns + 3, 1, 1),
        "sparse": (2 * columns + 5, 2, 3),
    }[layout]
    span = (rows * row_stride + columns * column_stride + 63) // 16 * 16
    count = torch.Size(leading).numel()
    buffer = poisoned((count * span + offset,), x.dtype, x.device)
    view = buffer.as_strided((count, rows, columns), (span, row_stride, column_stride), offset)
    return view.copy_(x.reshape(view.shape)).view(x.shape)
