"""A norm and a gated MLP in three launches, with no wide intermediate in memory."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_fp8 import ops, reference
from torch_fp8.autograd import gate_gradient
from torch_fp8.input_gradient import input_gradient
from torch_fp8.nn import blocks, functional, norms
from torch_fp8.nn.linear import Linear
from torch_fp8.recipes import BLOCK_1X128, EPILOGUE_LAYOUTS, NORM_LAYOUTS, PER_ROW, PER_TENSOR


class _Options(NamedTuple):
    norm: str
    eps: float
    activation: str
    input_scaling: str
    hidden_scaling: str
    out_dtype: torch.dtype


class _Parameters(NamedTuple):
    norm_weight: Tensor
    norm_bias: Tensor | None
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    gate_up: Tensor
    gate_up_scale: Tensor
    down: Tensor
    down_scale: Tensor


def _rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _gate_up_arguments(
    x: Tensor, residual: Tensor | None, own: _Parameters, options: _Options
) -> tuple[tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None], list[Tensor]]:
    """The first product's operands, scales and bias, and the new residual if there is one."""
    data, scale, *new_residual = ops.norm_quantize(
        x,
        own.norm_weight,
        options.eps,
        residual,
        options.input_scaling,
        bias=own.norm_bias,
        norm=options.norm,
    )
    arguments = (_rows(data), own.gate_up.t(), _rows(scale), own.gate_up_scale.t())
    return (*arguments, own.gate_up_bias), new_residual


def _forward(
    x: Tensor, residual: Tensor | None, own: _Parameters, options: _Options
) -> tuple[Tensor, ...]:
    """The output as a matrix, and the new residual if there is one."""
    arguments, new_residual = _gate_up_arguments(x, residual, own, options)
    hidden, scale = ops.gated_gemm(
        *arguments, options.activation, out_scaling=options.hidden_scaling
    )
    y = ops.gemm(hidden, own.down.t(), scale, own.down_scale.t(), own.down_bias, options.out_dtype)
    return (y, *new_residual)


class _StraightThrough(torch.autograd.Function):
    """Gradients pass straight through both quantisations. Only the norm's input is kept for the
    backward pass, which computes the norm and the first product again."""

    @staticmethod
    def forward(
        ctx: Any, options: _Options, x: Tensor, residual: Tensor | None, *own: Any
    ) -> tuple[Tensor, ...]:
        results = _forward(x, residual, _Parameters(*own), options)
        ctx.options = options
        ctx.save_for_backward(x if residual is None else results[1], *own)
        return results

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, *grad_residual: Tensor) -> tuple[Tensor | None, ...]:
        h, *saved = ctx.saved_tensors
        own, options = _Parameters(*saved), ctx.options
        arguments, _ = _gate_up_arguments(h, None, own, options)
        grad_hidden = input_gradient(grad, own.down, own.down_scale, None, grad.dtype)
        both = ops.gemm(*arguments, torch.float32)
        grad_both = gate_gradient(grad_hidden, both, options.activation)
        grad_norm = input_gradient(
            grad_both.to(grad.dtype), own.gate_up, own.gate_up_scale, None, torch.float32
        )
        grad_rows, grad_weight = norms.gradients(
            grad_norm, _rows(h), own.norm_weight, options.eps, options.norm
        )
        grad_h = sum(grad_residual, grad_rows.view(h.shape)).to(h.dtype)
        biases = (own.norm_bias, own.gate_up_bias, own.down_bias)
        grad_biases = [
            None if bias is None else rows.sum(0, dtype=torch.float32).to(bias.dtype)
            for bias, rows in zip(biases, (grad_norm, grad_both, grad), strict=True)
        ]
        to_residual = grad_h if grad_residual else None
        return None, grad_h, to_residual, grad_weight, *grad_biases, None, None, None, None


def _refuse_extras(name: str, layer: Module, is_plain: bool = True) -> None:
    if not is_plain or layer._forward_hooks or layer._forward_pre_hooks:
        raise RuntimeError(
            f"{name} has a hook or an adapter, or a forward of its own, which would not run: "
            "GatedMLP uses only its weights. Keep the layers apart."
        )


def _frozen(name: str, layer: Module, scaling: str) -> Linear:
    overrides = type(layer).forward not in (torch.nn.Linear.forward, Linear.forward)
    _refuse_extras(name, layer, not (overrides and isinstance(layer, torch.nn.Linear)))
    if not isinstance(layer, Linear):
        return Linear.from_float(layer, scaling)
    if layer.learns or layer.weight_only:
        raise ValueError(
            f"{name} has {'training' if layer.learns else 'weight_only'}=True, but GatedMLP has "
            "frozen weights and quantises its inputs. Keep the layers apart, or pass wide ones."
        )
    return layer


def _joined(gate: Linear, up: Linear) -> Linear:
    def described(layer: Linear) -> str:
        bias = "no" if layer.bias is None else "a"
        weight = f"{layer.weight.dtype} {list(layer.weight.shape)}"
        return f"{weight} with {layer.scaling} scaling and {bias} bias"

    if described(gate) != described(up):
        raise ValueError(
            f"gate is {described(gate)}, and up is {described(up)}, but they must be alike. "
            "The order is gate, up, down."
        )
    layout = gate.recipe.weight
    frozen = blocks.joined([gate.frozen, up.frozen], layout)._replace(input_scale=None)
    bias = None
    if gate.bias is not None:
        learns = gate.bias.requires_grad or up.bias.requires_grad
        bias = Parameter(torch.cat([gate.bias, up.bias]).detach(), learns)
    return Linear.from_quantized(frozen, bias, "row" if layout is PER_TENSOR else gate.scaling)


class GatedMLP(Module):
    """down(activation(gate(n)) * up(n)), where n = norm(x + residual).

    It runs `norm_quantize`, `gated_gemm` and `gemm`. The weights are frozen FP8. Gradients reach
    x, the residual, the norm's parameters and the biases.

    The first product's input has row scales for tensor or row weights, and 1x128 ones for block.
    The second's has 1x128 scales. With mx weights, both have mx scales.

    Args:
        norm: an RMS or layer norm, whose parameters this shares. A layer that is not torch's needs
            a `weight` and an `eps` or `variance_epsilon`, and is refused if a trial row differs.
        gate_up: a linear layer with the gate's rows first. `from_layers` joins two.
        down: a linear layer.
        activation: any of `gemm`'s.
        scaling: as for `Linear`, for the layers that are wide. A `Linear` keeps its FP8 weight
            and scaling, but not its static input scale. `weight_only` and `training` ones are
            refused.
    """

    norm_weight: Parameter
    norm_bias: Parameter | None

    def __init__(
        self,
        norm: Module,
        gate_up: Module,
        down: Module,
        activation: str = "silu",
        scaling: str = "row",
    ) -> None:
        super().__init__()
        if activation not in reference.ACTIVATIONS:
            raise ValueError(
                f"activation is {activation!r}, but it must be one of "
                f"{', '.join(reference.ACTIVATIONS)}."
            )
        self.gate_up_proj = first = _frozen("gate_up", gate_up, scaling)
        self.down_proj = second = _frozen("down", down, scaling)
        if first.out_features != 2 * second.in_features:
            raise ValueError(
                f"the gate and up layers give {first.out_features} features together, but down "
                f"takes {second.in_features}, so they must give {2 * second.in_features}. For "
                "separate gate and up layers, use GatedMLP.from_layers."
            )
        _refuse_extras("norm", norm)
        weight, bias, self.eps, self.norm = norms.read(norm, first.in_features, first.weight.device)
        self.register_parameter("norm_weight", weight)
        self.register_parameter("norm_bias", bias)
        self.activation = activation
        # Where a fused kernel cannot find a recipe's input scales, it finds the next finer ones.
        self.input_scaling = NORM_LAYOUTS.get(first.recipe.input.name, PER_ROW).name
        self.hidden_scaling = EPILOGUE_LAYOUTS.get(second.recipe.input.name, BLOCK_1X128).name

    @classmethod
    def from_layers(
        cls,
        norm: Module,
        gate: Module,
        up: Module,
        down: Module,
        activation: str = "silu",
        scaling: str = "row",
    ) -> "GatedMLP":
        """Joins copies of the weights and biases of gate and up. No FP8 value changes: where
        one scale would span both, each row gets a copy of its own."""
        gate_up = _joined(_frozen("gate", gate, scaling), _frozen("up", up, scaling))
        return cls(norm, gate_up, down, activation, scaling)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """Returns the MLP's output, and with `residual` also the new residual, x + residual."""
        first, second, device_type = self.gate_up_proj, self.down_proj, x.device.type
        for name, layer in (("gate_up_proj", first), ("down_proj", second)):
            _refuse_extras(name, layer, type(layer) is Linear)
        if x.dim() == 0 or x.shape[-1] != first.in_features:
            raise RuntimeError(
                f"the input is {list(x.shape)}, but its last size must be {first.in_features}."
            )
        autocasts = device_type != "meta" and torch.is_autocast_enabled(device_type)
        dtype = torch.get_autocast_dtype(device_type) if autocasts else x.dtype
        if residual is not None and residual.dtype != x.dtype:  # As under autocast.
            common = torch.promote_types(x.dtype, residual.dtype)
            x, residual = x.to(common), residual.to(common)
        options = _Options(
            self.norm, self.eps, self.activation, self.input_scaling, self.hidden_scaling, dtype
        )
        own = _Parameters(
            self.norm_weight,
            self.norm_bias,
            first.bias,
            second.bias,
            first.weight,
            first.weight_scale,
            second.weight,
            second.weight_scale,
        )
        if torch.is_grad_enabled() and any(
            each is not None and each.requires_grad for each in (x, residual, *own)
        ):
            y, *new_residual = _StraightThrough.apply(options, x, residual, *own)
        else:
            with functional.below_autograd():
                y, *new_residual = _forward(x, residual, own, options)
        y = y.view(*x.shape[:-1], second.out_features)
        return (y, new_residual[0]) if new_residual else y

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any
    ) -> None:
        """A gate and an up layer that were quantised apart have finer scales than a joined one."""
        layer = self.gate_up_proj
        weight, scale = (
            state_dict.get(f"{prefix}gate_up_proj.{name}") for name in ("weight", "weight_scale")
        )
        if weight is not None and weight.shape == layer.weight.shape:
            shape = (
                layer.recipe.weight.matrix_shape(*weight.shape) if scale is None else scale.shape
            )
            if layer.weight_scale.shape != shape:
                layer.weight_scale = layer.weight_scale.new_ones(shape)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def extra_repr(self) -> str:
        return f"norm={self.norm!r}, eps={self.eps}, activation={self.activation!r}"
