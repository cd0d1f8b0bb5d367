"""`from_pretrained(..., quantization_config=Fp8Config())` and `save_pretrained` in diffusers."""

import contextlib
import weakref
from typing import Any

import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.models.modeling_utils import ModelMixin
from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from torch import Tensor

from torch_fp8.integrations.common import Loading, Method, Options, attach_before_saving
from torch_fp8.nn import filters, flattening, state
from torch_fp8.nn.scaled_tensor import ScaledTensor


class Fp8Config(Options, QuantizationConfigMixin):
    __doc__ = Options.__doc__


class Fp8Quantizer(Loading, DiffusersQuantizer):
    is_serializable = use_keep_in_fp32_modules = True
    supports_parallel_loading = False  # A weight's tensors may lie in two shards.

    def __init__(self, quantization_config: Fp8Config, **keywords: Any) -> None:
        super().__init__(quantization_config, **keywords)
        self.keys: set[str] = set()  # Of the checkpoint.
        self.waiting: dict[str, Tensor] = {}
        self.model: Any = lambda: None  # A strong reference would keep the weights in a cycle.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"model": self.model()}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        model = fields["model"]
        self.__dict__.update(fields, model=(lambda: None) if model is None else weakref.ref(model))

    def attach(self, model: Any) -> None:
        super().attach(model)
        self.model = weakref.ref(model)
        model.register_to_config(quantization_config=self.quantization_config)

    def remove_quantization_config(self, model: Any) -> None:
        for name in ("hf_quantizer", "quantization_method", "is_quantized"):
            vars(model).pop(name, None)
        fields = {k: v for k, v in model.config.items() if "quantization" not in k}
        model._internal_dict = FrozenDict(fields)

    def adjust_target_dtype(self, torch_dtype: torch.dtype) -> torch.dtype:
        return torch.float8_e4m3fn

    def get_special_dtypes_update(self, model: Any, torch_dtype: Any) -> dict[str, torch.dtype]:
        quantized = self.chosen.keys() | flattening.flattened_names(self.keys)
        wide = {name: each for name, each in model.named_parameters() if name not in quantized}
        return {name: torch_dtype or each.dtype for name, each in wide.items()}

    def _process_model_before_weight_loading(
        self, model: Any, state_dict: Any = None, **_: Any
    ) -> None:
        if state_dict is not None:  # from_single_file takes every file for a quantised one.
            self.pre_quantized = False
        self.model = weakref.ref(model)
        self.choose(model)
        self.check_keys(self.keys, model.state_dict(), self.pre_quantized)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        if self.waiting:
            raise ValueError(f"the checkpoint lacks a tensor that goes with {min(self.waiting)}")
        self.finish(model)
        return model

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: Any) -> list[str]:
        self.keys = set(loaded_keys)
        names = flattening.flattened_names(self.keys)
        return [key for key in loaded_keys if key.rpartition(".")[0] not in names]

    def maybe_update_state_dict(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self.keys:  # from_single_file, whose renaming would drop any scales.
            self.check_keys(set(state_dict), (), False)
        state_dict = dict(state_dict)
        for name in flattening.flattened_names(self.keys):
            keys = {name + suffix for suffix in flattening.SUFFIXES} & self.keys
            self.waiting.update({key: state_dict.pop(key) for key in keys & state_dict.keys()})
            if keys <= self.waiting.keys():
                parts = {key: self.waiting.pop(key) for key in keys}
                state_dict[name] = weight = flattening.assemble(name, parts)
                if weight.taps:
                    self._expect_filters(name)
        return state_dict

    def _expect_filters(self, name: str) -> None:
        """diffusers makes a tensor contiguous if its placeholder is, which would widen filters."""
        with contextlib.suppress(AttributeError):  # diffusers reports a weight that has no place.
            old = self.model().get_parameter(name)
            old.data = filters.as_filters(filters.as_rows(old.data).contiguous(), old.shape[2:])

    def check_if_quantized_param(
        self, model: Any, param_value: Tensor, param_name: str, *_: Any, **keywords: Any
    ) -> bool:
        return param_name in self.chosen or isinstance(param_value, ScaledTensor)

    def create_quantized_param(
        self, model: Any, value: Tensor, name: str, device: Any, *_: Any, **keywords: Any
    ) -> None:
        parent, _, attribute = name.rpartition(".")  # type: ignore[assignment]
        # A saved weight is copied, as its file may be overwritten while the model lives.
        moved = value.to(device, copy=isinstance(value, ScaledTensor))
        setattr(model.get_submodule(parent), attribute, self.prepared(model, name, moved))

    def get_state_dict_and_metadata(
        self, state_dict: dict[str, Tensor], safe_serialization: bool = False
    ) -> tuple[dict[str, Tensor], dict[str, str]]:
        own = state.own_state(self.model())
        if offloaded := [name for name, tensor in own.items() if tensor.is_meta]:
            raise ValueError(f"{offloaded[0]} is offloaded. Remove the hooks before saving.")
        return flattening.flatten(own), {}


AUTO_QUANTIZATION_CONFIG_MAPPING[Method.TORCH_FP8.value] = Fp8Config
AUTO_QUANTIZER_MAPPING[Method.TORCH_FP8.value] = Fp8Quantizer
attach_before_saving(ModelMixin)
