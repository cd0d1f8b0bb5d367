"""Checks of `moe` and of groups along K. Each returns what is wrong, if anything."""

from typing import Any

import torch
from torch import Tensor

from torch_fp8 import ops, reference
from torch_fp8.devices import target_of
from torch_fp8.formats import DTYPES
from torch_fp8.recipes import RECIPES, hidden_layout
from torch_fp8.routes import Routes
from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import Problem

_EXPERTS, _HIDDEN, _WIDTH = 3, 256, 128
OPTIONS: dict[str, dict[str, Any]] = {
    "a gate": {},
    "a clamped gate": {"limit": 24.0, "up_offset": 1.0},
    "an interleaved gate": {"interleaved": True},
    "weights first": {"weights_first": True},
}


def _exact(device: torch.device, scaling: str, m: int, n: int, k: int, groups: int = 0) -> Operands:
    native = target_of(device).native_type
    return Operands.exact(Problem(m, n, k, native, native, "fp32", scaling, groups=groups), device)


def _fault(result: Tensor, expected: Tensor, what: str) -> str | None:
    wrong = int((result != expected).sum())
    return f"{wrong} of {result.numel()} wrong for {what}" if wrong else None


def _layer(
    device: torch.device, scaling: str, tokens: int
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Two terms for each token, with weights that are powers of two, have only one sum."""
    up = _exact(device, scaling, tokens, 2 * _WIDTH, _HIDDEN, _EXPERTS)
    down = _exact(device, scaling, 1, _HIDDEN, _WIDTH, _EXPERTS)
    assert up.scale_b is not None and down.scale_b is not None
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(-1, _EXPERTS + 1, (tokens, 2), generator=generator).to(device)
    weights = torch.randint(-2, 1, (tokens, 2), generator=generator).to(device).float().exp2()
    operands = (up.a.bfloat16(), up.b.mT, down.b.mT, ids, weights, "relu")
    return operands, {
        "scale_up": up.scale_b.mT,
        "scale_down": down.scale_b.mT,
        "out_dtype": torch.float32,
    }


def check_options(name: str, device: torch.device) -> str | None:
    """16-bit inputs and MX scales keep every step exact."""
    for scaling, input_scaling in (("row", None), ("mx", "mx")):
        operands, keywords = _layer(device, scaling, 5)
        keywords |= OPTIONS[name] | {"input_scaling": input_scaling}
        result, expected = (module.moe(*operands, **keywords) for module in (ops, reference))
        if fault := _fault(result, expected, f"{scaling} scaling"):
            return fault
    return None


def check_scaling(scaling: str, tokens: int, device: torch.device) -> str | None:
    """Against the two products that `moe` runs, which have their own checks."""
    operands, keywords = _layer(device, scaling, tokens)
    x, w_up, w_down, ids, weights, activation = operands
    layout, routes = RECIPES[scaling].input, Routes.of(ids, _EXPERTS)
    native = DTYPES[target_of(device).native_type]
    data, scale = ops.quantize(routes.gather(x), native, layout.name)
    data, scale = ops.gated_gemm(
        data,
        w_up.mT,
        scale,
        keywords["scale_up"].mT,
        None,
        activation,
        native,
        hidden_layout(layout.name).name,
        offsets=routes.offsets,
    )
    rows = ops.grouped_gemm(
        data, w_down.mT, routes.offsets, scale, keywords["scale_down"].mT, None, torch.float32
    )
    keywords["input_scaling"] = layout.name
    result = ops.moe(*operands, **keywords)
    return _fault(result, routes.combine(rows, weights), f"{tokens} tokens")


def check_groups_along_k(device: torch.device) -> str | None:
    offsets = torch.tensor([3, 3, 150, 290], device=device)
    for scaling in RECIPES:
        operands = _exact(device, scaling, 19, 136, 300)
        arguments = (
            operands.a,
            operands.b,
            offsets,
            operands.scale_a,
            operands.scale_b,
            None,
            torch.float32,
        )
        result = ops.grouped_gemm(
            *arguments, out=torch.full((4, 19, 136), torch.nan, device=device)
        )
        if fault := _fault(result, reference.grouped_gemm(*arguments), f"{scaling} scaling"):
            return fault
    return None
