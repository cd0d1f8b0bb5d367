"""The FP8 linear layer."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_fp8.devices import native_dtype
from torch_fp8.formats import FP8_DTYPES, e4m3_like, half_like
from torch_fp8.nn import eager, functional
from torch_fp8.nn.scaled_tensor import ScaledTensor, check_flags, check_scaling
from torch_fp8.recipes import CODE_DTYPES, LAYER_RECIPES, Recipe

Layer = TypeVar("Layer", bound="Linear")


def check_options(scaling: str, weight_only: bool, training: bool) -> None:
    check_scaling(scaling)
    check_flags(weight_only=weight_only, training=training)
    if scaling in CODE_DTYPES:
        raise ValueError(
            f"scaling is {scaling!r}, but convert and the layers of torch_fp8.nn hold only FP8. "
            "Use torch_fp8.quantize_model."
        )
    if weight_only and training:
        raise ValueError("weight_only stores FP8 weights and training keeps wide ones: choose one.")


def has_replaced(layer: Module, method: str) -> bool:
    """Whether this layer was given another method than its class's."""
    return getattr(getattr(layer, method), "__func__", None) is not getattr(type(layer), method)


def is_conv1d(layer: Module) -> bool:
    """Hugging Face's Conv1D is a linear layer that stores its weight as [in, out]."""
    kind = type(layer)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def weight_of(layer: Module) -> Tensor:
    """A wide layer's weight as [out, in]."""
    weight = layer.get_parameter("weight")
    return weight.t() if is_conv1d(layer) else weight


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` on FP8 kernels.

    Args:
        scaling: tensor, row, mx, or block (1x128 for the input and 128x128 for the weight).
        weight_only: multiply by the input in 16 bits instead of quantising it.
        training: keep a wide weight that learns. Otherwise `weight` is frozen FP8, with
            `weight_scale` beside it, and gradients reach only the input and the bias.
    """

    weight_scale: Tensor
    input_scale: Tensor | None  # Static, and for the e4m3 type of the weight's encoding.
    wide_dtype: torch.dtype | None = None  # Of the weight that a frozen one stands for.
    replaces_conv1d = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        scaling: str = "row",
        weight_only: bool = False,
        training: bool = False,
    ) -> None:
        check_options(scaling, weight_only, training)
        self.learns = True  # Until the weight has been drawn.
        super().__init__(in_features, out_features, bias, device, dtype)
        self._adopt(self.weight, self.bias, scaling, weight_only, training)

    @classmethod
    def from_float(
        cls, layer: Module, scaling: str = "row", weight_only: bool = False, training: bool = False
    ) -> "Linear":
        """Quantises a `torch.nn.Linear` or a Conv1D, which is left as it is. The bias is shared."""
        if not isinstance(layer, torch.nn.Linear) and not is_conv1d(layer):
            raise TypeError(f"from_float takes a Linear or a Conv1D, not {type(layer).__name__}.")
        source: Any = layer
        converted = cls.from_weight(weight_of(layer), source.bias, scaling, weight_only, training)
        converted.replaces_conv1d = is_conv1d(layer)
        return converted.train(layer.training)

    @classmethod
    def from_weight(
        cls: type[Layer],
        weight: Tensor,
        bias: Parameter | None = None,
        scaling: str = "row",
        weight_only: bool = False,
        training: bool = False,
    ) -> Layer:
        """From a wide weight of [out, in]."""
        check_options(scaling, weight_only, training)
        layer = cls(weight.shape[-1], weight.shape[-2], device="meta", training=True)
        layer._adopt(weight, bias, scaling, weight_only, training)
        return layer

    @classmethod
    def from_quantized(
        cls: type[Layer], frozen: functional.Frozen, bias: Parameter | None, scaling: str
    ) -> Layer:
        """From an FP8 weight, with a scale of the shape that `scaling` gives."""
        layer = cls(frozen.weight.shape[-1], frozen.weight.shape[-2], device="meta", training=True)
        layer.scaling = scaling
        layer.register_parameter("bias", bias)
        layer.freeze(frozen)
        return layer

    def _adopt(
        self, weight: Tensor, bias: Parameter | None, scaling: str, weight_only: bool, learns: bool
    ) -> None:
        self.scaling = scaling
        self.input_scaling = None if weight_only else self.recipe.input.name
        self.register_parameter("bias", bias)
        if not learns:
            self.wide_dtype = weight.dtype
            quantized = self._quantized(weight, native_dtype(weight.device))
            self.freeze(functional.Frozen(*quantized, self.input_scaling, None))
        elif isinstance(weight, Parameter):
            self.weight = weight
        else:
            self.weight = Parameter(weight.detach().contiguous(), weight.requires_grad)

    def _quantized(self, weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return functional.quantize_weight(weight.detach(), dtype, self.recipe.weight)

    def freeze(self, frozen: functional.Frozen) -> None:
        """Takes this FP8 weight and these scales in place of its own."""
        self.learns, self.input_scaling = False, frozen.input_scaling
        self.weight = Parameter(frozen.weight, requires_grad=False)
        self.register_buffer("weight_scale", frozen.scale)
        self.register_buffer("input_scale", frozen.input_scale)

    @property
    def recipe(self) -> Recipe:
        """What `scaling` names. A loaded or calibrated layer may scale its input otherwise."""
        return LAYER_RECIPES[self.scaling]

    @property
    def frozen(self) -> functional.Frozen:
        return functional.Frozen(
            self.weight, self.weight_scale, self.input_scaling, self.input_scale
        )

    def scaled_weight(self, transposed: bool = False) -> Tensor:
        """The weight as other code may read it. A frozen one shares this layer's memory."""
        if self.learns:
            return self.weight.mT.contiguous() if transposed else self.weight
        dtype = self.wide_dtype or (torch.bfloat16 if self.bias is None else self.bias.dtype)
        frozen = self.frozen._replace(weight=self.weight.detach())
        return ScaledTensor.from_quantized(frozen, self.scaling, dtype, transposed)

    @property
    def weight_only(self) -> bool:
        return self.input_scaling is None

    def operand_dtypes(self, input_dtype: torch.dtype) -> tuple[torch.dtype, torch.dtype]:
        """The types that the forward product multiplies."""
        native = native_dtype(self.weight.device)
        if self.learns:
            return native, native
        if self.weight_only:
            return half_like(input_dtype), self.weight.dtype
        quantized = native if self.input_scale is None else e4m3_like(self.weight.dtype)
        return quantized, self.weight.dtype

    def reset_parameters(self) -> None:
        if self.learns:
            return super().reset_parameters()
        shape, has_bias = (self.in_features, self.out_features), self.bias is not None
        wide = torch.nn.Linear(*shape, has_bias, self.weight.device)
        self.load_state_dict(wide.state_dict(), strict=False)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.compiler.is_compiling() and not self.learns:
            # A module's attributes are slow to read. Wrappers take tensors out of these dicts.
            own: Any = self._parameters
            buffers: Any = self._buffers
            weight, scale = own.get("weight"), buffers.get("weight_scale")
            is_plain = type(input) is Tensor and type(weight) is Parameter and scale is not None
            if is_plain and "bias" in own and "input_scale" in buffers:
                static = buffers["input_scale"]
                y = eager.linear(input, weight, scale, self.input_scaling, static, own["bias"])
                if y is not None:
                    return y
        if input.dim() == 0 or input.shape[-1] != self.in_features:
            raise RuntimeError(
                f"the input is {list(input.shape)}, but its last size must be {self.in_features}."
            )
        if hasattr(self.weight, "placements"):  # A DTensor, whose module is slow to import.
            from torch_fp8.nn.parallel import sharded_linear

            return sharded_linear(self, input)
        x = functional.as_rows(input)
        if self.learns:
            y = functional.TrainedWeight.apply(x, self.weight, self.bias, self.scaling)
        else:
            y = functional.linear(x, self.frozen, self.bias)
        return y.view(*input.shape[:-1], self.out_features)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Linear":
        """`.to()` and `.half()` move the weight and the scales, but must not change their types."""
        if self.learns:
            return super()._apply(fn, recurse)
        if self.wide_dtype:
            self.wide_dtype = fn(self.weight.new_empty(0, dtype=self.wide_dtype)).dtype
        kept = (self.weight, self.weight_scale, self.input_scale)

        def keeping_types(tensor: Tensor) -> Tensor:
            if not any(tensor is own for own in kept):
                return fn(tensor)
            bits = torch.int32 if tensor.dtype == torch.float32 else torch.uint8
            return fn(tensor.view(bits)).view(tensor.dtype)

        return super()._apply(keeping_types, recurse)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any
    ) -> None:
        """Copying would cast a weight of another type, and so change what its scale means."""
        weight = state_dict.get(prefix + "weight")
        if isinstance(weight, ScaledTensor) and weight.scaling in CODE_DTYPES:
            weight = state_dict[prefix + "weight"] = weight.dequantize()
        if isinstance(weight, ScaledTensor) and not self.learns and (found := weight.matrices()):
            frozen, transposed = found
            if not transposed and frozen.scale.shape == self.weight_scale.shape:
                weight = state_dict[prefix + "weight"] = frozen.weight
                state_dict[prefix + "weight_scale"] = frozen.scale
            if frozen.input_scale is not None:
                state_dict[prefix + "input_scale"] = frozen.input_scale
        if not self.learns and weight is not None and weight.dtype != self.weight.dtype:
            if weight.dtype in FP8_DTYPES:
                self.weight.data = self.weight.data.view(weight.dtype)
            else:
                quantized = self._quantized(weight, self.weight.dtype)
                state_dict[prefix + "weight"], state_dict[prefix + "weight_scale"] = quantized
        is_static = (
            prefix + "input_scale" in state_dict and not self.learns and not self.weight_only
        )
        if is_static and self.input_scale is None:
            self.input_scale = torch.ones(1, device=self.weight.device)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def extra_repr(self) -> str:
        if self.learns or self.weight_only:
            mode = f", {'training' if self.learns else 'weight_only'}=True"
        else:
            mode = ", static input scale" * (self.input_scale is not None)
        return f"{super().extra_repr()}, scaling={self.scaling!r}{mode}"
