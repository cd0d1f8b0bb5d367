"""What the quantizers of transformers and diffusers share."""

import functools
from collections.abc import Container, Iterable
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_fp8 import integrations
from torch_fp8.checkpoints import reading, schemes, weights
from torch_fp8.nn import pairing, quantization, report, selection
from torch_fp8.nn.flattening import RECIPE
from torch_fp8.nn.linear import Linear
from torch_fp8.nn.scaled_tensor import ScaledTensor, check_flags, check_scaling


class Method(str, Enum):
    """diffusers needs a member of an enum."""

    TORCH_FP8 = "torch_fp8"


def _patterns(skip: Any) -> list[str] | None:
    if skip is None:
        return None
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if not all(isinstance(each, str) for each in patterns):
        raise ValueError(f"skip is {skip!r}, but it must be a pattern of names, or a list of them.")
    return patterns


class Options:
    """The arguments of `quantize_model`, for `from_pretrained(..., quantization_config=...)`."""

    def __init__(
        self,
        scaling: str = "row",
        weight_only: bool = False,
        skip: selection.Skip = None,
        verbose: bool = True,
        quant_method: str = Method.TORCH_FP8,
        **unknown: Any,
    ) -> None:
        schemes.check_own_names(unknown, "Fp8Config")
        if quant_method != Method.TORCH_FP8:
            raise ValueError(f"quant_method is {quant_method!r}, but it must be 'torch_fp8'.")
        self.quant_method = Method.TORCH_FP8
        self.scaling, self.weight_only, self.verbose = scaling, weight_only, verbose
        self.skip = skip

    def __setattr__(self, name: str, value: Any) -> None:
        """The libraries' `update` and `from_dict` also set fields after `__init__`."""
        if name == "scaling":
            check_scaling(value)
        elif name in ("weight_only", "verbose"):
            check_flags(**{name: value})
            value = bool(value)
        elif name == "skip":
            value = _patterns(value)
        super().__setattr__(name, value)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"quant_method": self.quant_method.value}

    to_diff_dict = to_dict  # Both libraries print a config through it.


class Loading:
    """Quantises each weight as it is read, or takes it as it was saved."""

    quantization_config: Any
    pre_quantized: bool

    is_trainable = is_qat_trainable = is_compileable = True

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.chosen: dict[str, bool] = {}  # Whether each weight to quantise is transposed.
        self.stored: list[str] | None = None
        self.reasons: dict[str, str] = {}
        self.device_map: dict[str, Any] = {}

    def validate_environment(self, *_: Any, device_map: Any = None, **keywords: Any) -> None:
        if isinstance(device_map, dict):
            self.device_map = device_map

    def is_on_disk(self, name: str) -> bool:
        """accelerate's files hold only plain tensors."""
        owners = [key for key in self.device_map if not key or f"{name}.".startswith(f"{key}.")]
        return bool(owners) and self.device_map[max(owners, key=len)] == "disk"

    def choose(self, model: Module) -> None:
        # `load` names the weights that it passes as ScaledTensors, and no others are quantised.
        self.stored = vars(self.quantization_config).pop("stored", None)
        if self.stored is not None:
            self.chosen = dict.fromkeys(self.stored, False)
        elif not self.pre_quantized:
            config = self.quantization_config
            plan = selection.plan(model, config.skip, scaling=config.scaling)
            self.chosen = {name: each.transposed for each in plan.weights for name in each.names}
            self.reasons = plan.reasons

    def check_keys(self, stored: set[str], own: Container[str], expected: bool) -> None:
        """The libraries would drop another exporter's scales, and take its codes for values.

        Args:
            expected: whether the checkpoint may hold what `save_pretrained` writes.
        """
        for key in sorted(key for key in stored if key not in own):
            if reading.is_weight_scale(key) or (key.endswith(RECIPE) and not expected):
                raise ValueError(
                    f"the checkpoint has {key}, so it is already quantised, and Fp8Config takes "
                    "wide weights. Open it with torch_fp8.load or torch_fp8.load_into."
                )

    def prepared(self, model: Module, name: str, value: Tensor) -> Tensor:
        """The parameter that the model gets for a tensor of the checkpoint."""
        expected = model.get_parameter(name)
        if value.shape != expected.shape:
            raise ValueError(
                f"{name} is {list(value.shape)}, but the model needs {list(expected.shape)}"
            )
        if self.is_on_disk(name):
            return value.dequantize() if isinstance(value, ScaledTensor) else value
        if not isinstance(value, ScaledTensor) and self.stored is None:
            config = self.quantization_config
            value = quantization.quantized(
                name, value, config.scaling, config.weight_only, self.chosen[name]
            )
        return Parameter(weights.for_device(value), requires_grad=False)

    def finish(self, model: Module) -> None:
        self.attach(model)
        pairing.pair_weights(model)
        config = self.quantization_config
        integrations.attach(model, config.scaling, config.weight_only)
        if self.pre_quantized or not config.verbose:
            return
        for name in self.chosen:
            on_disk = self.is_on_disk(name)
            self.reasons[name] = "offloaded to the disk" if on_disk else "not in the checkpoint"
        scaled = [each for each in model.parameters() if isinstance(each, ScaledTensor)]
        before = report.memory_of(model) + sum(each.nbytes - each.stored_bytes for each in scaled)
        report.show(model, len(scaled), self.reasons, before)

    def attach(self, model: Any) -> None:
        model.hf_quantizer = self

    def _dequantize(self, model: Module, dtype: torch.dtype | None = None) -> Module:
        quantization.dequantize_model(model)
        model.hf_quantizer = self  # type: ignore[assignment]  # The caller deletes it.
        return model if dtype is None else model.to(dtype)


def attach_before_saving(kind: Any) -> None:
    """A model of which only a part was quantised has no quantizer, and would save bare codes. The
    libraries have no hook for that, so `save_pretrained` is wrapped."""
    save_pretrained = kind.save_pretrained

    @functools.wraps(save_pretrained)
    def wrapper(model: Module, *arguments: Any, **keywords: Any) -> Any:
        parts: Iterable[Any] = (*model.modules(), *model.parameters())
        if first := [each for each in parts if isinstance(each, Linear | ScaledTensor)][:1]:
            integrations.attach(model, first[0].scaling, first[0].weight_only)
        return save_pretrained(model, *arguments, **keywords)

    kind.save_pretrained = wrapper
