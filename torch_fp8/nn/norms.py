"""Reads a wide normalisation layer as the arguments of `norm_quantize`, and differentiates it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_fp8.reference import normalize


class Norm(NamedTuple):
    weight: Parameter
    bias: Parameter | None
    eps: float
    kind: str  # rms or layer


def gradients(
    grad: Tensor, rows: Tensor, weight: Tensor, eps: float, kind: str
) -> tuple[Tensor, Tensor]:
    """Those of the rows, in fp32, and of the weight."""
    rows, scaled = rows.float(), grad * weight.float()
    if kind == "layer":
        rows, scaled = (x - x.mean(-1, keepdim=True) for x in (rows, scaled))
    factor = (rows.square().mean(-1, keepdim=True) + eps).rsqrt()
    unit = rows * factor
    of_rows = factor * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))
    return of_rows, (grad * unit).sum(0).to(weight.dtype)


def _computes(layer: Module, norm: Norm) -> bool:
    """Tries a row whose mean is far from 0, with weights near 1 that hide no difference. The margin
    is for a layer that rounds to 16 bits."""
    ramp = torch.linspace(0, 1, len(norm.weight), device=norm.weight.device)
    row, weight = (4 * ramp - 1).to(norm.weight.dtype)[None], (ramp + 0.5).to(norm.weight.dtype)
    own = {"weight": weight} if norm.bias is None else {"weight": weight, "bias": weight / 2}
    with torch.no_grad():
        expected = normalize(row, weight, own.get("bias"), norm.eps, norm.kind)
        error = (torch.func.functional_call(layer, own, row).float() - expected).abs()
    return bool((error <= 2.0**-5 * (expected.abs() + 1)).all())


def read(layer: Module, features: int, device: torch.device) -> Norm:
    """Takes torch's RMSNorm and LayerNorm, and any layer with a `weight` and an `eps` or
    `variance_epsilon` that computes the same, as most of Hugging Face's do."""
    source: Any = layer
    name = type(layer).__name__
    eps_name = next((each for each in ("eps", "variance_epsilon") if hasattr(layer, each)), None)
    if eps_name is None or not hasattr(layer, "weight"):
        raise TypeError(
            f"the norm is a {name}, but it must be an RMS or layer norm, with a weight and an eps "
            "or variance_epsilon."
        )
    shape = list(source.normalized_shape if source.weight is None else source.weight.shape)
    if shape != [features]:
        raise ValueError(f"the norm is over {shape}, but the next layer takes {features} features.")
    weight, eps = source.weight, getattr(layer, eps_name)
    if weight is None:
        weight = Parameter(torch.ones(features, device=device), requires_grad=False)
    if eps is None:  # torch's RMSNorm then takes that of the type in which it computes.
        eps = torch.finfo(torch.float32).eps
    norm = Norm(weight, getattr(layer, "bias", None), eps, "rms")
    if type(layer) is torch.nn.RMSNorm:
        return norm
    if type(layer) is torch.nn.LayerNorm:
        return norm._replace(kind="layer")
    if weight.is_meta:
        raise ValueError(
            f"a {name} on the meta device cannot show what it computes. Load it first."
        )
    for candidate in (norm, norm._replace(kind="layer")):
        if _computes(layer, candidate):
            return candidate
    raise ValueError(
        f"{name} computes neither RMS norm nor layer norm times its weight. If it multiplies by "
        "1 + weight, as Gemma's does, pass a torch.nn.RMSNorm with that as its weight."
    )
