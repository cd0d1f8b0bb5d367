"""The right answers, from ml_dtypes and float64. Nothing here comes from the package."""

import ml_dtypes
import numpy as np
import torch

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
E4M3Z, E5M2Z = torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
E8M0 = torch.float8_e8m0fnu
FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
FP8 = [E4M3, E5M2, E4M3Z, E5M2Z]
WIDE = [FP16, BF16, FP32]

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

ACTIVATIONS = {
    "none": lambda x: x,
    "relu": lambda x: x.clamp(min=0),
    "gelu": lambda x: x / 2 * (1 + torch.erf(x / 2**0.5)),
    "gelu_tanh": lambda x: x / 2 * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "silu": lambda x: x / (1 + torch.exp(-x)),
    "gelu_sigmoid": lambda x: x * torch.sigmoid(1.702 * x),
}


def name(value):
    """A test id."""
    return str(value).removeprefix("torch.").removeprefix("float8_")


def numpy_type(dtype):
    text = str(dtype).removeprefix("torch.")
    return getattr(ml_dtypes, text, None) or getattr(np, text)


def bits(x):
    return x.detach().view(_BITS[x.itemsize]).cpu()


def to_numpy(x):
    return bits(x).numpy().view(numpy_type(x.dtype))


def from_numpy(array, dtype):
    integers = np.array(array, order="C").view(numpy_type(_BITS[dtype.itemsize]))
    return torch.from_numpy(integers).view(dtype)


def exact(x):
    with np.errstate(all="ignore"):
        return torch.from_numpy(np.array(to_numpy(x).astype(np.float64)))


def rounded(values, dtype, saturate=True):
    """Rounds an fp32 array."""
    with np.errstate(all="ignore"):
        if saturate and dtype in FP8:
            largest = np.float32(torch.finfo(dtype).max)
            values = np.where(np.abs(values) > largest, np.copysign(largest, values), values)
        return from_numpy(values.astype(numpy_type(dtype)), dtype)


def tensor(values, dtype, device):
    return rounded(np.array(values, dtype=np.float32), dtype).to(device)


def spread(scale, shape, vector_dim=-1):
    """The scale of each element, in float64."""
    if scale is None:
        return torch.ones((), dtype=torch.float64)
    values = exact(scale)
    if values.numel() == 1:
        return values.reshape(())
    if values.dim() == 1:
        return values[:, None] if vector_dim == -2 else values
    for dim, size in zip((-2, -1), (1, 1, *shape)[-2:], strict=True):
        block = next(
            b for b in (1, max(size, 1), 128, 32) if values.shape[dim] == -(-size // b) or not size
        )
        values = values.index_select(dim, torch.arange(size) // block)
    return values


def product(a, b, scale_a=None, scale_b=None):
    """The product, and the sum of its terms' magnitudes."""
    x, y = exact(a) * spread(scale_a, a.shape, -2), exact(b) * spread(scale_b, b.shape)
    return x @ y, x.abs() @ y.abs()


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    wrong = (bits(actual) != bits(expected)).nonzero()
    assert len(wrong) == 0, f"{len(wrong)} differ, first at {wrong[0].tolist()}"


def assert_equal(actual, expected):
    """Equal values, with NaN equal to NaN. `expected` is rounded to the type of `actual`."""
    expected = torch.as_tensor(expected, dtype=torch.float64)
    expected = exact(rounded(expected.float().numpy(), actual.dtype))
    torch.testing.assert_close(exact(actual), expected, rtol=0, atol=0, equal_nan=True)


def assert_within(actual, expected, error):
    """Every element is within `error` of `expected`, plus half a step of the output type."""
    assert actual.shape == expected.shape
    info = torch.finfo(actual.dtype)
    step = 0.25 if actual.dtype in (E5M2, E5M2Z) else info.eps
    if actual.dtype in FP8:
        expected = expected.clamp(-info.max, info.max)
    bound = error + step / 2 * (expected.abs() + error).clamp(min=info.smallest_normal)
    wrong = (~((exact(actual) - expected).abs() <= bound)).nonzero()
    assert len(wrong) == 0, (
        f"{len(wrong)} of {actual.numel()} are off, first at {wrong[0].tolist()}"
    )


def assert_quantized_within(data, scale, expected, error, block):
    """`data` and `scale` are those of values within `error` of `expected`, with one scale for each
    `block` of a row, or for the whole row if that is 0."""
    assert data.shape == expected.shape
    expected, error = torch.atleast_2d(expected), torch.atleast_2d(error)
    block = block or expected.shape[-1]

    def scale_of(magnitudes, rounding):
        amax = torch.stack([part.amax(-1) for part in magnitudes.split(block, -1)], -1)
        ideal = (amax / torch.finfo(data.dtype).max * rounding).clamp(min=2.0**-126)
        return ideal.log2().ceil().exp2() if scale.dtype == E8M0 else ideal

    least = scale_of(expected.abs() - error, 1 - 2.0**-23)
    most = scale_of(expected.abs() + error, 1 + 2.0**-23)
    assert scale.shape == least.shape
    assert ((least <= exact(scale)) & (exact(scale) <= most)).all(), "a scale is off"
    each = exact(scale).repeat_interleave(block, -1)[..., : expected.shape[-1]]
    divided_error = (error + 2.0**-23 * expected.abs()) / each
    assert_within(torch.atleast_2d(data), expected / each, divided_error)


def gated(both, activation):
    gate, up = both.tensor_split(2, -1)
    return ACTIVATIONS[activation](gate) * up


def normalized(h, weight, bias, eps, norm):
    centred = h - h.mean(-1, keepdim=True) if norm == "layer" else h
    y = centred / (centred.square().mean(-1, keepdim=True) + eps).sqrt() * weight
    return y if bias is None else y + bias


def sum_error(k, magnitudes, device):
    """fp32 loses at most 2^-24 of the magnitudes for each term and each scale. A GPU's matrix unit
    may add short runs at its own precision, for which the interface promises 1e-3."""
    return magnitudes * (1e-3 if device.type == "cuda" else (k + 8) * 2.0**-24)
