"""The FP8 linear layer."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_fp8 import ops
from torch_fp8.formats import FP8_DTYPES, LAYER_SCALINGS
from torch_fp8.nn import functional


def check_options(scaling: str, weight_only: bool, training: bool) -> None:
    if scaling not in LAYER_SCALINGS:
        raise ValueError(
            f"scaling is {scaling!r}, but it must be one of {', '.join(LAYER_SCALINGS)}."
        )
    if weight_only and training:
        raise ValueError("weight_only stores FP8 weights and training keeps wide ones: choose one.")


def is_conv1d(layer: Module) -> bool:
    """Hugging Face's Conv1D is a linear layer that stores its weight as [in, out]."""
    kind = type(layer)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


class Linear(Module):
    """`torch.nn.Linear` on FP8 kernels.

    Args:
        scaling: tensor, row, mx, or block (1x128 for the input and 128x128 for the weight).
        weight_only: multiply by the input in 16 bits instead of quantising it.
        training: keep a wide weight that learns. Otherwise `weight` is frozen FP8, with
            `weight_scale` beside it, and gradients reach only the input and the bias.
    """

    weight: Tensor
    weight_scale: Tensor
    bias: Parameter | None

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
        super().__init__()
        check_options(scaling, weight_only, training)
        self.in_features, self.out_features = in_features, out_features
        self.scaling, self.weight_only, self.learns = scaling, weight_only, training
        wide = torch.nn.Linear(in_features, out_features, bias, device, dtype)
        self._adopt(wide.weight, wide.bias)

    @classmethod
    def from_float(
        cls, layer: Module, scaling: str = "row", weight_only: bool = False, training: bool = False
    ) -> "Linear":
        """Quantises a `torch.nn.Linear` or a Conv1D, which is left as it is. The bias is shared."""
        if not isinstance(layer, torch.nn.Linear) and not is_conv1d(layer):
            raise TypeError(f"from_float takes a Linear or a Conv1D, not {type(layer).__name__}.")
        source: Any = layer
        weight = source.weight
        if is_conv1d(layer):
            weight = Parameter(weight.detach().t().contiguous(), weight.requires_grad)
        options: dict[str, Any] = {
            "scaling": scaling,
            "weight_only": weight_only,
            "training": training,
        }
        converted = cls(weight.shape[1], weight.shape[0], device="meta", **options)
        converted._adopt(weight, source.bias)
        return converted.train(layer.training)

    def _adopt(self, weight: Tensor, bias: Parameter | None) -> None:
        if not self.learns:
            data, scale = ops.quantize(weight.detach(), None, LAYER_SCALINGS[self.scaling][1])
            weight = Parameter(data, requires_grad=False)
            self.register_buffer("weight_scale", scale)
        self.weight = weight
        self.register_parameter("bias", bias)

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() == 0 or input.shape[-1] != self.in_features:
            raise RuntimeError(
                f"the input is {list(input.shape)}, but its last size must be {self.in_features}."
            )
        leading, device_type = input.shape[:-1], input.device.type
        x = input.reshape(math.prod(leading), self.in_features)
        if device_type != "meta" and torch.is_autocast_enabled(device_type):
            x = x.to(torch.get_autocast_dtype(device_type))
        if self.learns:
            y = functional.TrainedWeight.apply(x, self.weight, self.bias, self.scaling)
        else:
            input_scaling = None if self.weight_only else LAYER_SCALINGS[self.scaling][0]
            y = functional.linear(x, self.weight, self.weight_scale, self.bias, input_scaling)
        return y.view(*leading, self.out_features)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Linear":
        """`.to()` and `.half()` move the weight and its scale, but must not change their types."""
        if self.learns:
            return super()._apply(fn, recurse)
        kept = (self.weight, self.weight_scale)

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
        if not self.learns and weight is not None and weight.dtype != self.weight.dtype:
            if weight.dtype in FP8_DTYPES:
                self.weight.data = self.weight.data.view(weight.dtype)
            else:
                quantized = ops.quantize(
                    weight.detach(), self.weight.dtype, LAYER_SCALINGS[self.scaling][1]
                )
                state_dict[prefix + "weight"], state_dict[prefix + "weight_scale"] = quantized
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def extra_repr(self) -> str:
        mode = (
            ", training=True" if self.learns else ", weight_only=True" if self.weight_only else ""
        )
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, scaling={self.scaling!r}{mode}"
        )
