"""Opens Hugging Face models that were saved in FP8, int8 or 4 bits."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch

from torch_fp8 import devices, integrations
from torch_fp8.checkpoints import convolutions, experts, extras, hugging_face, reading, schemes
from torch_fp8.checkpoints.tensors import Lazy, Tensors
from torch_fp8.nn import selection
from torch_fp8.nn.conversion import freeze_layers
from torch_fp8.nn.linear import is_conv1d
from torch_fp8.nn.scaled_tensor import WIDE_DTYPES, ScaledTensor

_HUB_OPTIONS = ("revision", "token", "cache_dir", "force_download", "local_files_only")


def _and_more(names: list[str]) -> str:
    return names[0] + f" and {len(names) - 1} more tensors" * (len(names) > 1)


def _read(
    model: Any, names: hugging_face.Names, tensors: Tensors, scheme_of: schemes.Schemes
) -> dict[str, Lazy]:
    """`model` has no weights, and shows what each tensor is for."""

    def use_of(key: str) -> reading.Use | None:
        shape = tensors.shape(key) if key in tensors else []
        stored = key.removesuffix(".weight")
        name, transposed, turned = stored, False, False
        if experts.owner(names, key) is None:
            if not (targets := names.targets(key)):
                return None
            name, _, attribute = targets[0].rpartition(".")
            layer = model.get_submodule(name)
            if attribute not in (matrices := selection.matrices_of(layer)):
                return None
            if len(shape) == 3:  # Some families turn joined experts as they are loaded.
                is_turned = shape[1] != shape[2] == getattr(layer, attribute).shape[1]
                is_turned &= shape[1] == getattr(layer, attribute).shape[2]
                transposed = matrices[attribute] != is_turned
            # These files have it as a linear layer's, [..., out, in].
            turned = is_conv1d(layer) or (f"{key}_blocks" in tensors and matrices[attribute])
        if not (scheme := scheme_of(stored, "") or scheme_of(name, "Linear")):
            raise ValueError(f"{key} is quantised, but the config gives no scheme for it")
        return reading.Use(scheme, transposed, turned)

    state = reading.take_packed(tensors, use_of, model.config.dtype)
    floats = {name for name, each in model.state_dict().items() if each.is_floating_point()}
    reading.refuse_bare_codes(tensors, lambda key: not floats.isdisjoint(names.targets(key)))
    # GPTQ's packers may give a bias of zeros to a layer that has none.
    biases = [key.removesuffix("weight") + "bias" for key in state]
    state |= reading.take_all(tensors, use_of, model.config.dtype)
    experts.join(model, names, state)
    for key in biases:
        if key in state and not names.targets(key) and not state[key].read().any():
            del state[key]
    return state


def _checked(model: Any, found: dict[str, Any], folder: Path) -> Any:
    """transformers only logs these, and draws new values for what it could not load."""
    unused = reading.check_unused(model, found["unexpected_keys"])
    for name, shape, needed in sorted(found["mismatched_keys"]):
        raise ValueError(f"{name} is {list(shape)}, but the model needs {list(needed)}")
    if missing := sorted(found["missing_keys"]):
        raise ValueError(f"{folder} lacks {_and_more(missing)}")
    if unused:
        warnings.warn(f"the model has no place for {_and_more(unused)} of {folder}", stacklevel=4)
    return model


def _warn_of_widening(model: Any, quantized: list[str]) -> None:
    """A weight that is offloaded is on the meta device, and says nothing of its type."""
    weights = {name: model.get_parameter(name) for name in quantized}
    if wide := [
        name for name, x in weights.items() if not (isinstance(x, ScaledTensor) or x.is_meta)
    ]:
        warnings.warn(
            f"{_and_more(wide)} had to be dequantised. The model joins or cuts the checkpoint's "
            "tensors there, and they differ in scheme or their scales do not allow it.",
            stacklevel=4,
        )


def _folder_of(path: Path) -> Path:
    """A checkpoint may be named by its config file."""
    return path if path.is_dir() else path.parent


def _open(folder: Path, config: Any, options: dict[str, Any]) -> Any:
    scheme_of, described = schemes.read(config), schemes.described(config)
    tensors, filters = Tensors(folder), convolutions.read(folder)
    if not (
        filters or any(map(tensors.is_fp8, tensors.names())) or reading.packed_weights(tensors)
    ):
        raise ValueError(
            f"the config in {folder} describes quantised weights, but its files have none"
        )
    options = {**options, "output_loading_info": True, "ignore_mismatched_sizes": True}
    with torch.device("meta"):
        empty = hugging_face.build(config, config.dtype)
    if empty.can_generate() and (saved := folder / "generation_config.json").exists():
        options.setdefault("generation_config", hugging_face.read_generation_config(saved))
    if described["quant_method"] == "torch_fp8":
        model, found = type(empty).from_pretrained(folder, config=config, **options)
        return _checked(model, found, folder)

    for each in (config, config.get_text_config(), config.get_text_config(decoder=True)):
        vars(each).pop("quantization_config", None)
    names = hugging_face.Names(empty, options.get("key_mapping"))
    state = _read(empty, names, tensors, scheme_of)
    cache_scales = extras.take_cache_scales(names, state)
    usual = scheme_of("", "Linear") or schemes.Scheme("row", "row")
    ours = integrations.transformers.Fp8Config(usual.scaling, usual.inputs is None, verbose=False)
    quantized = [name for key in state if state[key].is_quantized for name in names.targets(key)]
    ours.stored = quantized
    if empty.can_generate():
        options.setdefault("generation_config", empty.generation_config)
    model, found = type(empty).from_pretrained(
        None, config=config, state_dict=state, quantization_config=ours, **options
    )
    model._weight_conversions = None  # If it is saved wide, it gets the family's own layout.
    if cache_scales and (of_cache := schemes.cache_scheme(described)):
        model._cache_scales = extras.CacheScales(of_cache, cache_scales)
    _warn_of_widening(_checked(model, found, folder), quantized)
    convolutions.restore(model, filters)
    return model


def load(
    path_or_name: str | os.PathLike[str], device: devices.DeviceLike = None, **options: Any
) -> Any:
    """Opens a Hugging Face model that was saved in FP8, int8 or 4 bits by compressed-tensors,
    transformers (DeepSeek, Qwen, gpt-oss), FBGEMM, ModelOpt, Quark, AWQ, GPTQ, `save` or
    `save_pretrained`.

    It refuses integer embeddings, an unknown tensor under a layer, a norm or an activation, and
    GPTQ zero points on which that format's readers disagree: one that is stored as 15, or any but 8
    under `sym`. An unknown tensor elsewhere gets a warning. A tensor that two files hold is read
    from the one that the index names, and is refused if there is no index. ModelOpt's and Quark's
    cache scales are dropped if the cache is not FP8. A convolution from `save` stays wide if it is
    offloaded, or if another program has changed its weight. An adapter in the folder is applied, as
    transformers does, which needs peft.

    Args:
        path_or_name: a folder, or a model on the hub.
        device: by default the GPU, if there is one.
        options: for transformers' `from_pretrained`, such as `device_map`, `dtype`, `revision`,
            `attn_implementation`, or a field of the config.
    """
    hugging_face.check_version()
    for name in options.keys() & {"config", "quantization_config", "output_loading_info"}:
        raise TypeError(f"load does not take {name}, because it sets that itself.")
    if options.get("device_map") is None:
        options["device_map"] = devices.resolve(device)
    elif device is not None:
        raise ValueError("pass device or device_map, not both.")
    name, inside = os.fspath(path_or_name), Path(options.pop("subfolder", None) or "")
    hub = {option: options.pop(option) for option in _HUB_OPTIONS if option in options}
    first = [str(inside / each) for each in ("*.json", convolutions.FILE)]
    config = hugging_face.read_config(place := hugging_face.fetch(name, first, **hub) / inside)
    has_filters = (_folder_of(place) / convolutions.FILE).exists()
    if has_filters and not getattr(config, "quantization_config", None):
        config.quantization_config = schemes.write({}, [])  # Nothing else is quantised.
    described = schemes.described(config)
    schemes.read(config)  # A scheme that is not supported fails before the weights are fetched.
    weights = [str(inside / each) for each in ("*.safetensors", "adapter_model.bin")]
    folder = _folder_of(hugging_face.fetch(name, weights, **hub) / inside)

    older = options.pop("torch_dtype", None)
    dtype = options.pop("dtype", None) or older or "auto"
    if dtype == "auto":
        dtype = config.dtype if config.dtype in WIDE_DTYPES else torch.bfloat16
    config.dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if config.dtype not in WIDE_DTYPES:
        raise ValueError(f"dtype is {dtype}, but it must be float32, bfloat16, float16 or 'auto'.")
    config.update({field: options.pop(field) for field in list(options) if hasattr(config, field)})

    model = _open(folder, config, options)
    model.name_or_path = model.config.name_or_path = name
    usual = model.hf_quantizer.quantization_config
    integrations.detach(model)  # Unlike transformers' quantised models, this one takes `.half()`.
    freeze_layers(model)
    integrations.attach(model, usual.scaling, usual.weight_only)
    if described["quant_method"] == "fbgemm_fp8" and described.get("activation_scale_ub"):
        extras.bound_inputs(model, described["activation_scale_ub"])
    if (folder / hugging_face.ADAPTER_FILE).exists() and not hasattr(model, "peft_config"):
        model.load_adapter(str(folder))
    return model
