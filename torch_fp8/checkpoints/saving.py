"""Writes a quantised model as a compressed-tensors checkpoint."""

import copy
import os
import shutil
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torch_fp8 import files
from torch_fp8.checkpoints import (
    convolutions,
    experts,
    extras,
    global_scales,
    hugging_face,
    packed,
    schemes,
    shards,
    weights,
)
from torch_fp8.checkpoints.schemes import Scheme
from torch_fp8.nn import blocks, restoration
from torch_fp8.nn.conv import Conv
from torch_fp8.nn.functional import Frozen
from torch_fp8.nn.linear import Linear, is_conv1d
from torch_fp8.nn.scaled_tensor import ScaledTensor
from torch_fp8.recipes import MX, RECIPES

_EARLIER_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "model-?????-of-?????.safetensors",
    "hf_quant_config.json",
    convolutions.FILE,
)


def _unwrapped(model: Any) -> Any:
    """The model inside torch.compile's wrappers, with any adapter merged into a copy of it."""
    model = getattr(model, "_orig_mod", model)
    if hasattr(model, "peft_config"):
        if any(config.is_prompt_learning for config in model.peft_config.values()):
            raise ValueError("a prompt cannot be merged into the weights. Use save_pretrained.")
        model = copy.deepcopy(model)
        if hasattr(model, "merge_and_unload"):
            return _unwrapped(model.merge_and_unload())
        for name, layer in reversed(list(model.named_modules())):
            if hasattr(layer, "unload_and_optionally_merge_module"):
                model.set_submodule(
                    name, layer.unload_and_optionally_merge_module(True, False, None)
                )
            elif hasattr(layer, "adapter_layer_names"):
                layer.merge()
                model.set_submodule(name, layer.get_base_layer())
    if compiled := [name for name, each in model.named_modules() if "_orig_mod" in each._modules]:
        shared = {id(each): each for each in (*model.parameters(), *model.buffers())}
        model = copy.deepcopy(model, shared)
        for name in reversed(compiled):
            model.set_submodule(name, model.get_submodule(name)._orig_mod)
    return model


def _state_of(model: Any) -> dict[str, Tensor]:
    """With every linear layer's weight as [out, in], and without the second of two tied weights."""
    state = hugging_face.whole_state(model)
    converted = restoration.converted_layers(model)
    for name, layer in model.named_modules(remove_duplicate=False):
        key = f"{name}.weight"
        if isinstance(layer, Linear) and name in converted and layer.learns:
            state[key] = ScaledTensor.from_float(layer.weight, layer.scaling)
        elif isinstance(layer, Conv) and layer.linear.learns:
            rows = ScaledTensor.from_float(layer.linear.weight, layer.linear.scaling)
            state[key] = rows.as_filters(layer.kernel_size)
        elif is_conv1d(layer) or getattr(layer, "replaces_conv1d", False):
            state[key] = state[key].t() if isinstance(state[key], ScaledTensor) else state[key]
    for name, source in model.all_tied_weights_keys.items():
        is_wide = name in state and source in state and not isinstance(state[name], ScaledTensor)
        if is_wide and state[name].data_ptr() == state[source].data_ptr():
            del state[name]
    experts.split_llama4(model, state)
    return state


def _in_own_layout(name: str, frozen: Frozen, scaling: str) -> tuple[Frozen, str]:
    """Drops the copies of scales that joining or cutting made. One scale for a weight that was
    joined from several becomes one for each row."""
    block = RECIPES[scaling].weight.block_rows or len(frozen.weight)
    rows = blocks.row_scales(frozen)
    coarse = frozen._replace(scale=rows[::block])
    if block == 1 or torch.equal(blocks.row_scales(coarse), rows):
        return coarse, scaling
    if rows.shape[1] == 1:
        return frozen, "row"
    raise ValueError(
        f"a block of {block} rows spans {name} and the weight that it is joined to, and "
        "compressed-tensors stores them apart. Use row scaling, or save_pretrained."
    )


def _tensors_of(name: str, frozen: Frozen, scaling: str) -> dict[str, Tensor]:
    weight, scale, _, input_scale, _ = weights.as_ocp(frozen)
    scale = scale.view(torch.uint8) if scale.dtype == MX.dtype else scale
    tensors = {"weight": weight, "weight_scale": scale.reshape(1) if scaling == "tensor" else scale}
    if input_scale is not None:
        tensors["input_scale"] = input_scale
    return {f"{name}.{suffix}": tensor for suffix, tensor in tensors.items()}


def _packed_tensors_of(
    name: str, frozen: Frozen, scheme: Scheme, dtype: torch.dtype
) -> dict[str, Tensor]:
    try:
        return {f"{name}.{end}": x for end, x in packed.write(frozen, scheme, dtype).items()}
    except ValueError as error:
        raise ValueError(
            f"compressed-tensors cannot hold {name}: {error}. Use save_pretrained."
        ) from error


def _common_int4(state: dict[str, Tensor]) -> Scheme:
    return packed.common_int4(
        [
            weight.frozen.mapped(lambda part: part.flatten(0, -2))
            for weight in state.values()
            if isinstance(weight, ScaledTensor) and weight.scaling == "int4"
        ]
    )


def _compress(state: dict[str, Tensor], int4: Scheme | None = None) -> dict[str, Scheme]:
    """Replaces each linear layer's weight with its tensors, and returns the layers' schemes."""
    found = {
        key.removesuffix(".weight"): (weight, matrices[0])
        for key, weight in state.items()
        if isinstance(weight, ScaledTensor) and weight.dim() == 2 and key.endswith(".weight")
        if (matrices := weight.matrices()) and not matrices[1]
    }
    int4 = int4 or _common_int4(state)
    layers = {}
    for name, frozen in global_scales.shared({k: part for k, (_, part) in found.items()}).items():
        weight = found[name][0]
        if frozen.is_packed:
            frozen = frozen._replace(input_scaling=None, input_scale=None)
        inputs = frozen.input_scaling if frozen.input_scale is None else schemes.STATIC
        scheme = int4 if weight.scaling == "int4" else Scheme(weight.scaling, inputs)
        del state[f"{name}.weight"]
        if scheme.is_fp8:
            frozen, scaling = _in_own_layout(name, frozen, weight.scaling)
            scheme = scheme._replace(scaling=scaling)
            state.update(_tensors_of(name, frozen, scaling))
        else:
            state.update(_packed_tensors_of(name, frozen, scheme, weight.dtype))
        layers[name] = scheme
    return layers


def _warn_of_experts(layers: dict[str, Scheme]) -> None:
    for name, scheme in layers.items():
        has_int8_inputs = scheme.scaling == "int8" and scheme.inputs
        if ".experts." in name and (
            scheme.scaling == "nvfp4" or scheme.zero_points or has_int8_inputs
        ):
            return warnings.warn(
                f"transformers misreads or refuses these {scheme.scaling} experts in "
                "compressed-tensors' format. Open them with torch_fp8.load.",
                stacklevel=3,
            )


def _warn_of_inputs(state: dict[str, Tensor]) -> None:
    for name, weight in state.items():
        if isinstance(weight, ScaledTensor) and weight.frozen.is_packed and not weight.weight_only:
            return warnings.warn(
                f"4-bit weights such as {name} are saved for 16-bit inputs, though this model "
                "gives them FP8 ones. save_pretrained keeps that.",
                stacklevel=3,
            )


def _warn_of_conv1d(model: Any, layers: dict[str, Scheme]) -> None:
    for name, layer in model.named_modules():
        if name in layers and (is_conv1d(layer) or getattr(layer, "replaces_conv1d", False)):
            return warnings.warn(
                f"transformers misreads Conv1D layers such as {name} in compressed-tensors' "
                "format. Open them with torch_fp8.load.",
                stacklevel=3,
            )


def _wide_layers(model: Any, stored: Iterable[str], layers: dict[str, Scheme]) -> list[str]:
    """By their names in the file and in the model, since readers match either."""
    names = hugging_face.Names(model)
    quantized = {target for name in layers for target in names.targets(f"{name}.weight")}
    wide = {
        f"{name}.weight"
        for name, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, torch.nn.Linear)
        or is_conv1d(layer)
        or name.endswith((".gate", ".router"))
    } - quantized
    wide |= {key for key in stored if key.endswith(".weight") and wide & set(names.targets(key))}
    return sorted(key.removesuffix(".weight") for key in wide)


def _write_weights(
    model: Any, state: dict[str, Tensor], writer: shards.Writer, limit: int | str
) -> tuple[dict[str, Scheme], list[str]]:
    """Returns the layers' schemes, and the quantised weights that `load` will get back wide. The
    family's layout and the format both copy weights on their device, so only a batch is changed at
    once."""
    layers: dict[str, Scheme] = {}
    int4, widened = _common_int4(state), []
    for batch in shards.batches(state, limit):
        batch |= {name: x.dequantize() for name, x in convolutions.among(batch).items()}
        batch = hugging_face.as_published(model, batch)
        layers |= _compress(batch, int4)
        widened += [name for name, tensor in batch.items() if isinstance(tensor, ScaledTensor)]
        writer.add(batch)
    writer.finish()
    return layers, widened


def _config_of(model: Any, quantization: dict[str, Any] | None) -> Any:
    config = copy.deepcopy(model.config)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    config.architectures = [type(model).__name__]
    wide = (each for each in model.parameters() if each.is_floating_point() and each.itemsize > 1)
    config.dtype = next(wide).dtype
    if quantization:
        config.quantization_config = quantization
    return config


def save(model: Any, path: str | os.PathLike[str], max_shard_size: int | str = "5GB") -> None:
    """Writes a quantised Hugging Face model to a folder, in compressed-tensors' format.

    Layers that are being trained are quantised on the way, and an adapter is merged into a copy of
    the model. A checkpoint that is in the folder is replaced only once the new one is whole.

    Sibling NVFP4 layers with the same input features are saved with the largest of their global
    scales. No value changes, but for groups below about 2^-14 of the largest weight. A layer keeps
    its own if sharing would cost more, as for one from another tool.

    A model in which only convolutions are quantised gets no `quantization_config`. One in which
    only joined experts are is refused, as they would be saved wide.
    """
    if not hasattr(model, "config") or not hasattr(model, "can_generate"):
        raise TypeError(
            f"save takes a model of transformers, not {type(model).__name__}. "
            "For any other module, use save_pretrained or save its state_dict."
        )
    hugging_face.check_version()
    shards.check_limit(max_shard_size)
    folder = files.user_path(path)
    if (adapter := folder / hugging_face.ADAPTER_FILE).exists():
        raise ValueError(
            f"{adapter} would be applied on top of the saved model. Save to another folder."
        )
    model = _unwrapped(model)
    extras.refuse_bound(model)
    cache = getattr(model, "_cache_scales", None)
    state = _state_of(model) | (cache.scales if cache else {})
    if not any(isinstance(each, ScaledTensor) for each in state.values()):
        raise ValueError(
            "the model has no quantised linear layers. Pass it to torch_fp8.quantize_model first."
        )
    with files.replacing_together(folder / "config.json", _EARLIER_FILES) as draft:
        writer = shards.Writer(draft, max_shard_size)
        layers, widened = _write_weights(model, state, writer, max_shard_size)
        convolutions.write(filters := convolutions.among(state), draft)
        if not layers and not filters:
            raise ValueError(
                f"compressed-tensors cannot hold {next(iter(widened), 'a weight')} or any other "
                "quantised weight of this model. Use save_pretrained."
            )
        _warn_of_experts(layers)
        _warn_of_inputs(state)
        _warn_of_conv1d(model, layers)
        if widened:
            warnings.warn(
                f"{len(widened)} weights, such as {widened[0]}, are saved wide: transformers would "
                "read their codes without the scales. save_pretrained keeps them quantised.",
                stacklevel=2,
            )
        quantization = schemes.write(layers, _wide_layers(model, writer.places, layers))
        if cache:
            quantization["kv_cache_scheme"] = cache.scheme
        # With only convolutions, it is a wide checkpoint to other readers.
        _config_of(model, quantization if layers else None).save_pretrained(draft)
        if model.can_generate():
            model.generation_config.save_pretrained(draft)
        for file in draft.iterdir():  # safetensors makes files that only their owner can read.
            shutil.copymode(draft / "config.json", file)
