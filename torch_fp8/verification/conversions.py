"""Checks of the conversions. Each returns what is wrong, if anything."""

import itertools

import torch
from torch import Tensor

from torch_fp8 import four_bit, ops, reference
from torch_fp8.bench import measure
from torch_fp8.dequantize_operator import dequantize
from torch_fp8.formats import FLOAT_DTYPES, HALF_DTYPES, NAMES
from torch_fp8.recipes import LAYOUTS, NORM_LAYOUTS
from torch_fp8.verification.samples import is_same


def _every_code(dtype: torch.dtype) -> Tensor:
    return torch.arange(256, dtype=torch.uint8).view(dtype)


def check_special_values(narrow: torch.dtype, device: torch.device) -> str | None:
    """Every code to every type, and back from every tie, from overflow, infinity and NaN."""
    codes = _every_code(narrow)
    grid = codes.float().nan_to_num(0, 0, 0).unique()
    beyond = torch.tensor([1.03, 1.1, 1e9, torch.inf, torch.nan]) * grid[-1]
    values = torch.cat([grid, (grid[1:] + grid[:-1]) / 2, beyond, -beyond])
    casts = [(codes, each) for each in FLOAT_DTYPES]
    for (x, dtype), saturate in itertools.product([*casts, (values, narrow)], [True, False]):
        expected = reference.cast(x, dtype, None, saturate)
        if not is_same(ops.cast(x.to(device), dtype, None, saturate), expected):
            return f"wrong from {NAMES[x.dtype]} to {NAMES[dtype]} with saturate={saturate}"
    return None


def check_dequantize(scaling: str, device: torch.device) -> str | None:
    x = torch.randn(2, 5, 272, generator=torch.Generator().manual_seed(0))
    weight, scale, outer, *_ = *four_bit.quantize(x, scaling), None
    on_device = weight.to(device), scale.to(device), None if outer is None else outer.to(device)
    for dtype in (*HALF_DTYPES, torch.float32):
        expected = four_bit.dequantize(weight, scale, outer, dtype)
        if not is_same(dequantize(*on_device, dtype), expected):
            return f"wrong in {NAMES[dtype]}"
    return None


def check_seeds(narrow: torch.dtype, device: torch.device) -> str | None:
    """A value a quarter of the way to the next code must round up a quarter of the time."""
    grid, count = _every_code(narrow).float().nan_to_num(0, 0, 0).unique(), 4099
    low, high = 1.0, grid[grid > 1][0].item()
    x = torch.full((count,), low + (high - low) / 4, device=device)
    ending = torch.tensor([grid[-1], grid[0]], device=device)  # These make the scale 1.
    operators = {
        "cast": lambda seed: ops.cast(x, narrow, seed=seed),
        "quantize": lambda seed: ops.quantize(torch.cat([x, ending]), narrow, seed=seed)[0][:count],
    }
    for name, operator in operators.items():
        first, again, other = (operator(torch.tensor(s, device=device)).float() for s in (5, 5, 6))
        if set(first.tolist()) != {low, high}:
            return f"{name} does not round to both of a value's neighbours, and only to them"
        if abs((first == high).float().mean() - 0.25) > 5 * (0.25 * 0.75 / count) ** 0.5:
            return f"{name} rounds with a bias"
        if not torch.equal(first, again) or torch.equal(first, other):
            return f"the bits of {name} do not follow from the seed"
    huge = torch.tensor([1e9, -1e9], device=device)
    if not is_same(ops.cast(huge, narrow, seed=torch.tensor(5, device=device)), ending.cpu()):
        return "cast does not saturate"
    return None


def check_scalings(wide: torch.dtype, narrow: torch.dtype, device: torch.device) -> str | None:
    values = torch.randn(136, 264, generator=torch.Generator().manual_seed(0)).to(wide)
    layouts = {"plain": lambda x: x, "transposed": torch.t, "unaligned": lambda x: x[:, 1:]}
    for layout, scaling in itertools.product(layouts, LAYOUTS):
        # A maximum beyond the type's own makes some values saturate.
        options = (narrow, scaling, layout == "unaligned", 1.5 * torch.finfo(narrow).max)
        data, scale = ops.quantize(layouts[layout](values.to(device)), *options)
        expected = reference.quantize(layouts[layout](values), *options)
        results = (data, scale, ops.cast(data, wide, scale))
        for result, right in zip(
            results, (*expected, reference.cast(expected[0], wide, expected[1])), strict=True
        ):
            if not is_same(result, right):
                return f"wrong with {scaling} scaling of a {layout} input"
    return None


def _is_norm_right(
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    bias: Tensor | None,
    options: tuple[str, torch.dtype, str],
    device: torch.device,
) -> bool:
    """The order of a row's additions is free, so the norm may be off by K roundings of fp32."""
    scaling, narrow, norm = options
    of_residual, of_bias = (None if each is None else each.to(device) for each in (residual, bias))
    results = ops.norm_quantize(
        x.to(device), weight.to(device), 1e-6, of_residual, scaling, narrow, of_bias, norm
    )
    data, scale, *new_residual = (each.cpu() for each in results)
    h = x if residual is None else x + residual
    expected = reference.normalize(h, weight, bias, 1e-6, norm)
    magnitudes = expected.abs() + weight.abs() + (0 if bias is None else bias.abs())
    error = (x.shape[-1] + 16) * 2.0**-23 * magnitudes
    least, most = (
        reference.quantize(limit.clamp(min=0), narrow, scaling)[1].float()
        for limit in (expected.abs() - error, expected.abs() + error)
    )
    subnormal = torch.finfo(narrow).smallest_normal * reference.expand_scale(scale, data)
    bound = error + measure.relative_step(narrow) / 2 * (expected.abs() + error + subnormal)
    return bool(
        (residual is None or torch.equal(new_residual[0], h))
        and ((least <= scale.float()) & (scale.float() <= most)).all()
        and ((reference.dequantize(data, scale) - expected).abs() <= bound).all()
    )


def check_norm(wide: torch.dtype, narrow: torch.dtype, device: torch.device) -> str | None:
    generator = torch.Generator().manual_seed(0)
    for k, norm, scaling in itertools.product([264, 4099, 16520], ["rms", "layer"], NORM_LAYOUTS):
        x, residual = torch.randn(2, 5, k, generator=generator).to(wide)
        weight, bias = torch.randn(2, k, generator=generator).to(wide)
        for added in [(residual, bias), (None, None)]:
            if not _is_norm_right(x, weight, *added, (scaling, narrow, norm), device):
                return f"wrong for {norm} norm with {scaling} scaling of rows of {k}"
    return None
