"""A quantised or converted model's state, as its architecture names and shapes it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from torch_fp8.formats import FP8_DTYPES
from torch_fp8.nn import conv, filters, flattening, restoration, selection
from torch_fp8.nn.experts import Experts
from torch_fp8.nn.functional import Frozen
from torch_fp8.nn.scaled_tensor import ScaledTensor
from torch_fp8.recipes import CODE_DTYPES


def own_state(model: Module) -> dict[str, Tensor]:
    """The state dict that the model would have after `quantize_model`."""
    restoration.refuse_fused(model)
    state = model.state_dict()
    for name, tensor in state.items():
        if hasattr(tensor, "placements"):
            raise ValueError(
                f"{name} is sharded. Save the model before it is, or its adapter only."
            )
    for name, layer in restoration.converted_layers(model).items():
        prefix = f"{name}." if name else ""
        if any(parameter.is_meta for parameter in layer.parameters()):
            raise ValueError(f"{name} is on the meta device. To offload, use quantize_model.")
        for key in layer.state_dict(prefix=prefix):
            del state[key]
        state |= {prefix + k: v.detach() for k, v in restoration.own_tensors(layer).items()}
    return state


def _adopt(old: ScaledTensor, new: Tensor) -> Tensor:
    """What `load_state_dict` is to copy. It loads a weight as it was saved, with its own scaling,
    and rounds a wide one as `quantize_model` does."""
    if new.shape != old.shape or new.is_meta or new.itemsize == 1:
        return new
    if not isinstance(new, ScaledTensor):
        wide = new if old.is_meta else new.to(old.device)
        if taps := old.taps:
            new = ScaledTensor.from_float(filters.as_rows(wide), old.scaling).as_filters(taps)
        else:
            new = ScaledTensor.from_float(wide, old.scaling, transposed=old.transposed)
        new.input_scaling, new.input_scale = old.input_scaling, old.input_scale
    if old.is_meta:  # Only `assign=True` fills it, and then a static scale has no value.
        if new.input_scale is not None and new.input_scale.is_meta:
            new.input_scale = None
        return new
    if (old.kind, old.transposed, old.scale.shape) != (new.kind, new.transposed, new.scale.shape):
        old.data = new.detach().to(old.device, old.dtype, copy=True)
    return new


def _taken(old: Tensor, transposed: bool, state: dict[str, Any], layer: str) -> Tensor:
    """The weight that a frozen layer's keys stand for. `old` is the model's, which may be wide."""
    codes, scale = state.pop(f"{layer}weight"), state.pop(f"{layer}weight_scale")
    static = state.pop(f"{layer}input_scale", None)
    if not isinstance(old, ScaledTensor):
        values = Frozen(codes, scale, None, None).values(torch.float32).to(old.dtype)
        return values.mT if transposed else values
    if old.scaling in CODE_DTYPES or codes.dtype not in FP8_DTYPES:
        raise ValueError(
            f"{layer}weight is {codes.dtype} with a weight_scale, but such keys are only for "
            f"FP8 codes and an FP8 model. This one has {old.scaling} scaling."
        )
    if (scale.shape, scale.dtype) != (old.scale.shape, old.scale.dtype):
        raise ValueError(
            f"{layer}weight is {codes.dtype} with a scale of {list(scale.shape)}, but the model's "
            f"is FP8 with {old.scaling} scaling, which needs {list(old.scale.shape)}."
        )
    frozen = Frozen(codes, scale, old.input_scaling, static)
    return ScaledTensor.from_quantized(frozen, old.scaling, old.dtype, old.transposed)


def _from_converted(module: Any, state: dict[str, Any], prefix: str) -> None:
    """Takes the keys that this module would have as a layer of `torch_fp8.nn`. It may be one that
    an earlier release converted, and this one leaves wide."""
    is_convolution = type(module) in conv.KINDS
    matrices = {"weight": False} if is_convolution else selection.matrices_of(module)
    for name, transposed in matrices.items():
        old = module._parameters.get(name)
        if old is None or is_lazy(old) or old.itemsize == 1 or hasattr(module, "weight_scale"):
            continue
        if name == "weight":
            layer, bias = prefix + "linear." * is_convolution, f"{prefix}bias"
        else:
            layer, bias = f"{prefix}{name}.", f"{prefix}{name}_bias"
        if (found := state.get(f"{layer}weight")) is None:
            continue
        has_codes = found.dtype in FP8_DTYPES
        if f"{layer}weight_scale" in state and (has_codes or isinstance(old, ScaledTensor)):
            new = _taken(old, transposed, state, layer)
        elif is_convolution and found.itemsize > 1:  # It learned in FP8.
            new = state.pop(f"{layer}weight")
        else:
            continue
        if is_convolution and new.shape != (rows := (len(old), old.shape[1:].numel())):
            raise RuntimeError(
                f"{layer}weight is {list(new.shape)}, but filters of {list(old.shape)} need "
                f"{list(rows)}."
            )
        state[prefix + name] = filters.as_filters(new, old.shape[2:]) if is_convolution else new
        if f"{layer}bias" in state:
            state[bias] = state.pop(f"{layer}bias")


def _for_converted(layer: Experts, state: dict[str, Any], prefix: str) -> None:
    """Renames and reshapes what `own_state` gave."""
    for name, _ in layer.named_children():
        if (weight := state.pop(prefix + name, None)) is not None:
            state[f"{prefix}{name}.weight"] = weight.mT if layer.source.is_transposed else weight
        if f"{prefix}{name}_bias" in state:
            state[f"{prefix}{name}.bias"] = state.pop(f"{prefix}{name}_bias")


def _turn_conv1d_weights(layers: dict[str, Any], state: dict[str, Any], prefix: str) -> None:
    """A Conv1D's weight is the transpose of ours. A square one cannot show which it is, so the
    others decide."""
    weights = {
        key: layer.weight
        for name, layer in layers.items()
        if getattr(layer, "replaces_conv1d", False) and (key := f"{prefix}{name}.weight") in state
    }
    if any(
        getattr(state[key], "transposed", False) or state[key].shape != own.shape
        for key, own in weights.items()
    ):
        state.update({key: state[key].t() for key in weights})


def before_loading(model: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Lets `load_state_dict` take a flat state dict, a converted model's, or the architecture's."""
    if flattening.flattened_names(state):
        whole = flattening.unflatten(state)
        state.clear()
        state.update(whole)
    layers = restoration.converted_layers(model)
    _turn_conv1d_weights(layers, state, prefix)
    for name, layer in model.named_modules(remove_duplicate=False):
        rename = _for_converted if isinstance(layer, Experts) else _from_converted
        rename(layer, state, f"{prefix}{name}." if name else prefix)
    for name, parameter in model.named_parameters(prefix.rstrip("."), remove_duplicate=False):
        if isinstance(parameter, ScaledTensor) and name in state:
            state[name] = _adopt(parameter, state[name])
