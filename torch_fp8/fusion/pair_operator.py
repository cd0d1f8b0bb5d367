"""`gated_gemm` for a gate and an up weight that are two tensors.

A compiled graph has no guard on where its weights lie, and may serve another layer or a model that
has moved. So whether the two are one matrix in memory is found at each call.
"""

from typing import Any

import torch
from torch import Tensor

from torch_fp8 import fakes, ops
from torch_fp8.formats import half_like
from torch_fp8.nn import blocks, functional, pairing


def _joined(first: Tensor, second: Tensor) -> Tensor:
    """For scales and biases, which are small enough to copy."""
    whole = pairing.joined(first, second)
    return blocks.cat([first, second], 0) if whole is None else whole


def _gated_gemm_pair(
    a: Tensor,
    scale_a: Tensor | None,
    gate: Tensor,
    gate_scale: Tensor,
    gate_bias: Tensor | None,
    up: Tensor,
    up_scale: Tensor,
    up_bias: Tensor | None,
    activation: str,
    out_dtype: torch.dtype,
    out_scaling: str | None,
) -> list[Tensor]:
    with functional.below_autograd():
        if (weight := pairing.joined(gate, up)) is None:
            dtype = out_dtype if out_scaling is None else half_like(a.dtype)
            y = ops.gemm(a, gate.t(), scale_a, gate_scale.t(), gate_bias, dtype, activation)
            y *= ops.gemm(a, up.t(), scale_a, up_scale.t(), up_bias, dtype)
            return [y] if out_scaling is None else list(ops.quantize(y, out_dtype, out_scaling))
        if gate_scale.numel() == 1:
            gate_scale, up_scale = (each.expand(len(gate), 1) for each in (gate_scale, up_scale))
        scale = _joined(gate_scale, up_scale)
        bias = None if gate_bias is None or up_bias is None else _joined(gate_bias, up_bias)
        options = (activation, out_dtype, out_scaling)
        results = ops.gated_gemm(a, weight.t(), scale_a, scale.t(), bias, *options)
        return [results] if isinstance(results, Tensor) else list(results)


def _fake(a: Tensor, scale_a: Tensor | None, gate: Tensor, *rest: Any) -> list[Tensor]:
    both = gate.new_empty(gate.shape[1], 2 * gate.shape[0])
    return fakes._gated_gemm(a, both, None, None, None, *rest[-3:])


_library = torch.library.Library("torch_fp8", "DEF")
_library.define("gated_gemm_pair" + torch.library.infer_schema(_gated_gemm_pair, mutates_args=()))
_library.impl("gated_gemm_pair", _gated_gemm_pair, "CompositeExplicitAutograd")
torch.library.register_fake("torch_fp8::gated_gemm_pair", _fake, lib=_library)
OPERATOR = torch.ops.torch_fp8.gated_gemm_pair.default
