"""`from_pretrained(..., quantization_config=Fp8Config())` and `save_pretrained` in transformers."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.modeling_utils import PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from torch_fp8.checkpoints import extras, hugging_face
from torch_fp8.four_bit import GROUPS
from torch_fp8.integrations.common import Loading, Method, Options, attach_before_saving
from torch_fp8.nn import flattening, restoration
from torch_fp8.nn.linear import Linear
from torch_fp8.nn.scaled_tensor import ScaledTensor

hugging_face.check_version()


@register_quantization_config(Method.TORCH_FP8.value)
class Fp8Config(Options, QuantizationConfigMixin):
    __doc__ = Options.__doc__


class _Step(ConversionOps):
    """transformers copies a step for each tensor, and a function is not copied."""

    def __init__(self, step: Callable[[Any, str, dict[str, Tensor]], dict[str, Tensor]]) -> None:
        self.step = lambda *arguments: step(*arguments)

    def convert(
        self, input_dict: dict[str, Any], model: Any, full_layer_name: str, **_: Any
    ) -> dict[str, Tensor]:
        tensors = {key: x[0] if isinstance(x, list) else x for key, x in input_dict.items()}
        return self.step(model, full_layer_name, tensors)


class _Parts(WeightConverter):
    """Collects the tensors that `flatten` made of each of the named weights."""

    def __init__(self, names: set[str], step: _Step) -> None:
        super().__init__([f"part{suffix}" for suffix in flattening.SUFFIXES], "whole", [step])
        places = {n + end: (n, f"part{end}") for n in names for end in flattening.SUFFIXES}
        self.rename_source_key = lambda key: places.get(key, (key, None))


@register_quantizer(Method.TORCH_FP8.value)
class Fp8Quantizer(Loading, HfQuantizer):
    def __init__(self, quantization_config: Fp8Config, **keywords: Any) -> None:
        super().__init__(quantization_config, **keywords)
        self.saved: set[str] = set()  # The weights that the checkpoint holds flattened.
        self.has_own_names = False
        self.conversions: Any = None

    @property
    def quantized_element_size(self) -> float:
        """For `device_map="auto"`. NVFP4 has the most scales of the 4-bit scalings."""
        return 0.5 + 1 / GROUPS["nvfp4"] if self.quantization_config.scaling in GROUPS else 1

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Any = None, **_: Any
    ) -> None:
        self.choose(model)
        keys = set()
        for file in (each for each in checkpoint_files or () if each.endswith(".safetensors")):
            with safe_open(file, "pt") as opened:
                keys.update(opened.keys())
        self.check_keys(keys, model.state_dict(), self.pre_quantized)
        self.saved = flattening.flattened_names(keys)
        if self.saved:  # Earlier releases cast the codes to the model's type as they read them.
            hugging_face.check_version("transformers>=5.21")

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        if self.saved:
            model._weight_conversions = None
        self.finish(model)
        return model

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self.chosen or param_name in self.saved

    def get_quantize_ops(self) -> _Step:
        def quantize(model: Any, _: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            return {
                name: self.prepared(model, name, value) if name in self.chosen else value
                for name, value in tensors.items()
            }

        return _Step(quantize)

    def get_new_dtype(self, converter: Any, param: Any, dtype: Any) -> torch.dtype | None:
        return None if isinstance(converter, _Parts) else dtype

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        """A flat checkpoint has the model's own names, so the family's conversions do not apply."""

        def assemble(model: Any, name: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            parts = {name + key.removeprefix("part"): value for key, value in tensors.items()}
            weight = flattening.assemble(name, parts).to(model.get_parameter(name).dtype, copy=True)
            return {name: self.prepared(model, name, weight)}

        return [_Parts(self.saved, _Step(assemble))] if self.saved else weight_conversions

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        """transformers calls this before it writes the config or converts the names."""
        if getattr(model, "_hf_peft_config_loaded", False):
            return model.state_dict(), {}  # Only the adapter is saved.
        extras.refuse_bound(model)
        if getattr(model, "_cache_scales", None):
            warnings.warn(
                "save_pretrained leaves out the KV cache's scales. torch_fp8.save keeps them.",
                stacklevel=4,
            )
        state = hugging_face.whole_state(model)
        if any(isinstance(each, ScaledTensor) for each in state.values()):
            model.config.quantization_config = self.quantization_config
            if not self.has_own_names:
                self.conversions = getattr(model, "_weight_conversions", None)
            model._weight_conversions, self.has_own_names = [], True
        return flattening.flatten(state), {}

    def remove_quantization_config(self, model: Any) -> None:
        if self.has_own_names:
            model._weight_conversions = self.conversions
        for name in ("hf_quantizer", "quantization_method", "is_quantized"):
            vars(model).pop(name, None)
        for name in ("quantization_config", "_is_quantized"):
            vars(model.config).pop(name, None)


def _restore_before_resizing(kind: Any) -> None:
    """transformers builds the new output head from the old one's `weight`, which in a converted
    layer is bare codes."""
    resize = kind.resize_token_embeddings

    @functools.wraps(resize)
    def wrapper(model: Any, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(head := model.get_output_embeddings(), Linear) and not head.learns:
            restoration.become_original(head)
        return resize(model, *arguments, **keywords)

    kind.resize_token_embeddings = wrapper


attach_before_saving(PreTrainedModel)
_restore_before_resizing(PreTrainedModel)
