"""Reads from a checkpoint's config how each layer is quantised, and writes that as
compressed-tensors does."""

import math
import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch

from torch_fp8.four_bit import GROUPS, LEAST_GROUP
from torch_fp8.nn.scaled_tensor import check_flags, check_scaling
from torch_fp8.recipes import (
    BLOCK_1X128,
    CODE_DTYPES,
    LAYOUTS,
    MX,
    PER_TENSOR,
    RECIPES,
    WEIGHT_LAYOUTS,
    ScaleLayout,
    input_scaling_of,
)

STATIC = "static"
_OWN_FIELDS = ("scaling", "weight_only", "skip", "verbose")  # Of `Fp8Config`.
_BLOCK = [RECIPES["block"].weight.block_rows, RECIPES["block"].weight.block_k]


class Scheme(NamedTuple):
    scaling: str  # Of the weight, by `ScaledTensor`'s names.
    inputs: str | None  # A scaling of `quantize`, STATIC, or None for inputs that stay wide.
    group: int | None = None  # Of int4. None is a whole row.
    zero_points: bool = False
    packing: str = "usual"  # Or the name of the tool whose own layout the file has.

    @property
    def is_fp8(self) -> bool:
        return self.scaling not in CODE_DTYPES

    @property
    def is_packed_int8(self) -> bool:
        """compressed-tensors puts int8 weights in words if their inputs stay wide."""
        return self.scaling == "int8" and self.inputs is None


# The scheme of the layer with this name and class, or None if the config does not cover it.
Schemes = Callable[[str, str], Scheme | None]


class UnsupportedError(ValueError):
    def __init__(self, method: str, what: str) -> None:
        super().__init__(
            f"the checkpoint uses {method} with {what}, which torch_fp8 does not support"
        )


def _flag(fields: dict[str, Any], name: str, default: bool = False) -> bool:
    value = fields.get(name)
    check_flags(**{f"the checkpoint's {name}": value})
    return default if value is None else bool(value)


def _number(fields: dict[str, Any], name: str, default: int | None = None) -> Any:
    """A later message would show the text "4" as if it were the number."""
    if isinstance(value := fields.get(name, default), str):
        raise ValueError(
            f"the checkpoint's config has {name} {value!r}, but it must be a number, with no quotes"
        )
    return value


def _names(fields: dict[str, Any], name: str) -> list[str]:
    """One name may stand alone, and is then no list of letters."""
    value = fields.get(name) or []
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(each, str) for each in names):
        raise ValueError(f"the checkpoint's config has {name} {value!r}, but it must list names")
    return list(names)


def _check_block(method: str, sizes: Any) -> str:
    if list(sizes or ()) != _BLOCK:
        raise UnsupportedError(method, f"blocks of {sizes} in place of {_BLOCK}")
    return "block"


def _check_group(method: str, size: Any) -> int | None:
    """The operators tell a group's size from the shapes, and take it for a power of two."""
    if size == -1:
        return None
    if type(size) is not int or size < LEAST_GROUP or size & (size - 1):
        raise UnsupportedError(
            method, f"a group_size of {size} in place of a power of two from {LEAST_GROUP} on"
        )
    return size


def _kind(arguments: dict[str, Any]) -> tuple[int, str]:
    return _number(arguments, "num_bits", 8), arguments.get("type", "int")


def _tensors_weights(arguments: dict[str, Any]) -> Scheme:
    method, (bits, kind) = "compressed-tensors", _kind(arguments)
    strategy, size = arguments.get("strategy") or "tensor", _number(arguments, "group_size")
    if arguments.get("actorder") not in (None, False, "weight", "static"):
        raise UnsupportedError(method, f"activation reordering (actorder {arguments['actorder']})")
    symmetric = _flag(arguments, "symmetric", True)
    if (bits, kind) == (4, "int") and strategy in ("group", "channel"):
        group = _check_group(method, size) if strategy == "group" else None
        return Scheme("int4", None, group, not symmetric)
    if (bits, kind, symmetric) == (4, "float", True):
        if (strategy, size) == ("tensor_group", GROUPS["nvfp4"]):
            return Scheme("nvfp4", None)
        if (strategy, size) == ("group", GROUPS["mxfp4"]):
            return Scheme("mxfp4", None)
    if bits == 4 and symmetric:
        raise UnsupportedError(method, f"4-bit {kind} weights scaled by {strategy} of {size}")
    scaling = _tensors_arguments(arguments, "weights", "int" if kind == "int" else "float")
    if kind == "int" and scaling not in ("tensor", "row"):
        raise UnsupportedError(method, f"int8 weights scaled by {strategy}")
    return Scheme("int8" if kind == "int" else scaling, None)


def _tensors_arguments(arguments: dict[str, Any], role: str, needed: str) -> str:
    """One 8-bit side of a compressed-tensors scheme, as a scaling of `quantize`."""
    bits, kind = _kind(arguments)
    if (bits, kind) != (8, needed):
        raise UnsupportedError("compressed-tensors", f"{bits}-bit {kind} {role}")
    if not _flag(arguments, "symmetric", True):
        raise UnsupportedError("compressed-tensors", f"asymmetric {bits}-bit {kind} {role}")
    strategy, size = arguments.get("strategy") or "tensor", _number(arguments, "group_size")
    if strategy == "block" and role == "weights":
        return _check_block("compressed-tensors", arguments.get("block_structure"))
    known = {"tensor": "tensor", "channel": "row", "token": "row"}
    if strategy == "group" and size == MX.block_k and "uint8" in str(arguments.get("scale_dtype")):
        return "mx"
    if strategy == "group" and size == BLOCK_1X128.block_k and role == "inputs":
        return "1x128"
    if strategy not in known:
        raise UnsupportedError("compressed-tensors", f"{role} scaled by {strategy} of {size}")
    return known[strategy]


def _static_or(method: str, scaling: str, dynamic: bool) -> str:
    if not dynamic and scaling != "tensor":
        raise UnsupportedError(method, f"static input scales by {scaling}")
    return scaling if dynamic else STATIC


def _compressed_tensors(config: dict[str, Any]) -> Schemes:
    if config.get("transform_config"):
        raise UnsupportedError("compressed-tensors", "a transform_config")
    if (sparse := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise UnsupportedError("compressed-tensors", f"{sparse} weights")
    targets = {}
    for group in config["config_groups"].values():
        if group.get("output_activations") or not group.get("weights"):
            raise UnsupportedError(
                "compressed-tensors", "a group that quantises outputs or no weights"
            )
        scheme = _tensors_weights(group["weights"])
        if (layout := group.get("format") or config.get("format") or "").startswith("marlin"):
            raise UnsupportedError("compressed-tensors", f"the format {layout}")
        if (inputs := group.get("input_activations")) and scheme.scaling not in GROUPS:
            scaling = _tensors_arguments(inputs, "inputs", _kind(group["weights"])[1])
            scheme = scheme._replace(
                inputs=_static_or("compressed-tensors", scaling, _flag(inputs, "dynamic"))
            )
        targets.update(dict.fromkeys(_names(group, "targets"), scheme))

    patterns = {target: re.compile(target[3:]) for target in targets if target.startswith("re:")}

    def of_layer(name: str, kind: str) -> Scheme | None:
        matches = (target for target, pattern in patterns.items() if pattern.match(name))
        return targets.get(name) or targets.get(next(matches, kind))

    return of_layer


def _fp8(config: dict[str, Any]) -> Schemes:
    if (fmt := config.get("fmt") or "e4m3") != "e4m3":
        raise UnsupportedError("fp8", f"{fmt} weights")
    if (kind := config.get("expert_dtype") or "fp8") != "fp8":
        raise UnsupportedError("fp8", f"{kind} experts")
    _check_fields("fp8", config, {"activation_scheme": ("static", "dynamic")})
    sizes = config.get("weight_block_size")
    static = str(config.get("activation_scheme")).lower() == "static"
    if list(sizes or ()) == [MX.block_rows, MX.block_k]:
        return lambda *_: Scheme("mx", STATIC if static else "mx")
    scaling = _check_block("fp8", sizes) if sizes else "tensor"
    return lambda *_: Scheme(scaling, STATIC if static else "1x128" if sizes else "row")


def _mxfp8(config: dict[str, Any]) -> Schemes:
    return _fp8(config | {"weight_block_size": [MX.block_rows, MX.block_k]})


def check_own_names(names: Iterable[str], owner: str) -> None:
    """A misspelt field would leave its default in force."""
    if unknown := [name for name in names if name not in (*_OWN_FIELDS, "quant_method")]:
        raise ValueError(
            f"{owner} has no field {unknown[0]!r}. The fields are {', '.join(_OWN_FIELDS)}."
        )


def _own(config: dict[str, Any]) -> Schemes:
    """What `save_pretrained` wrote. Each weight has its own scheme beside it, and this is the usual
    one."""
    check_own_names(config, "the checkpoint's torch_fp8 config")
    check_scaling(scaling := config["scaling"])
    scheme = Scheme(scaling, input_scaling_of(scaling, _flag(config, "weight_only")))
    return lambda *_: scheme


def _mxfp4(config: dict[str, Any]) -> Schemes:
    """gpt-oss as released, in which only the experts are quantised."""
    return lambda name, _: Scheme("mxfp4", None) if not name or ".experts" in name else None


def _check_fields(method: str, config: dict[str, Any], allowed: dict[str, tuple[Any, ...]]) -> None:
    for field, values in allowed.items():
        value = _number(config, field) if type(values[0]) is int else config.get(field)
        if value is not None and (value.lower() if isinstance(value, str) else value) not in values:
            raise UnsupportedError(method, f"{field} {value}")


def _awq(config: dict[str, Any]) -> Schemes:
    layouts = dict.fromkeys(("version", "format", "checkpoint_format"), ("gemm",))
    _check_fields("awq", config, {"bits": (4,), "zero_point": (True,), "dynamic": ({},), **layouts})
    _check_fields("awq", config, {"pack_method": ("reorder",)})  # Quark can write either order.
    if config.get("backend") == "llm-awq":
        raise UnsupportedError("awq", "backend llm-awq")
    scheme = Scheme(
        "int4", None, _check_group("awq", _number(config, "group_size", 128)), True, "awq"
    )
    return lambda *_: scheme


def _gptq(config: dict[str, Any]) -> Schemes:
    layouts = dict.fromkeys(("format", "checkpoint_format"), ("gptq", "gptq_v2"))
    unset: dict[str, Any] = dict.fromkeys(
        ("dynamic", "adapter", "rotation", "is_marlin_format"), (False, {})
    )
    _check_fields("gptq", config, {"bits": (4,), "pack_dtype": ("int32",), **layouts, **unset})
    group = _check_group("gptq", _number(config, "group_size", 128))
    if _flag(config, "desc_act") and group and not _flag(config, "static_groups"):
        raise UnsupportedError("gptq", "activation reordering (desc_act)")
    packing = (config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    scheme = Scheme("int4", None, group, not _flag(config, "sym"), packing)
    return lambda *_: scheme


def _fbgemm(config: dict[str, Any]) -> Schemes:
    bound = config.get("activation_scale_ub") or math.inf
    if type(bound) not in (int, float) or not bound > 0:
        raise ValueError(
            f"the checkpoint's config has activation_scale_ub {bound!r}, but it must be a positive "
            "number"
        )
    return lambda *_: Scheme("row", "row")


def _modelopt(config: dict[str, Any]) -> Schemes:
    known = {
        "FP8": Scheme("tensor", STATIC),
        "FP8_PER_CHANNEL_PER_TOKEN": Scheme("row", "row"),
        "FP8_PB_WO": Scheme("block", None),
        "MXFP8": Scheme("mx", "mx"),
        "NVFP4": Scheme("nvfp4", None),
        "W4A16_NVFP4": Scheme("nvfp4", None),
    }
    if not (scheme := known.get(algorithm := str(config.get("quant_algo")).upper())):
        raise UnsupportedError("modelopt", f"quant_algo {algorithm}")
    if scheme.scaling == "block":
        _check_block("modelopt", [size] * 2 if (size := _number(config, "group_size")) else _BLOCK)
    if scheme.scaling == "nvfp4":
        _check_fields("modelopt", config, {"group_size": (GROUPS["nvfp4"],)})
    return lambda *_: scheme


def _quark_dtype(side: Any) -> Any:
    return str(side.get("dtype")).lower() if isinstance(side, dict) else "several stages of"


def _quark_side(side: Any, role: str, needed: str) -> str:
    if (dtype := _quark_dtype(side)) != needed:
        raise UnsupportedError("quark", f"{dtype} {role}")
    if dtype == "int8" and not _flag(side, "symmetric", True):
        raise UnsupportedError("quark", f"asymmetric int8 {role}")
    scheme, size = side.get("qscheme"), _number(side, "group_size")
    if scheme == "per_block" and role == "weights":
        return _check_block("quark", side.get("block_size"))
    if scheme == "per_group" and size == MX.block_k and side.get("scale_format") == "e8m0":
        return "mx"
    if scheme == "per_group" and size == BLOCK_1X128.block_k and role == "inputs":
        return "1x128"
    if scheme not in ("per_tensor", "per_channel"):
        raise UnsupportedError("quark", f"{role} scaled {scheme} of {size}")
    if scheme == "per_channel" and role == "weights" and side.get("ch_axis") not in (None, 0, -2):
        raise UnsupportedError("quark", f"weights scaled along ch_axis {side['ch_axis']}")
    return "tensor" if scheme == "per_tensor" else "row"


def _quark_weights(side: Any) -> str:
    if (dtype := _quark_dtype(side)) not in ("fp4", "int8"):
        return _quark_side(side, "weights", "fp8_e4m3")
    scaling = _quark_side(side, "weights", dtype)
    if scaling not in (("mx",) if dtype == "fp4" else ("tensor", "row")):
        raise UnsupportedError("quark", f"{dtype} weights scaled {side.get('qscheme')}")
    if dtype == "fp4" and side.get("ch_axis") not in (None, 1, -1):
        raise UnsupportedError("quark", f"weights in groups along ch_axis {side['ch_axis']}")
    return "mxfp4" if dtype == "fp4" else "int8"


def _quark(config: dict[str, Any]) -> Schemes:
    for algorithm in config.get("algo_config") or ():
        for field in ("online_r1_rotation", "r4"):
            if algorithm.get(field):
                raise UnsupportedError("quark", f"an input_rotation at run time ({field})")

    def read(layer: dict[str, Any], pattern: str = "") -> Scheme:
        # Quark describes a KV cache by these layers' outputs.
        if layer.get("output_tensors") and not pattern.endswith(("q_proj", "k_proj", "v_proj")):
            raise UnsupportedError("quark", "quantised output_tensors")
        if layer.get("bias"):
            raise UnsupportedError("quark", "quantised biases")
        scaling = _quark_weights(layer["weight"])
        if scaling in GROUPS or not (inputs := layer.get("input_tensors")):
            return Scheme(scaling, None)
        of_inputs = _quark_side(inputs, "inputs", _quark_dtype(layer["weight"]))
        return Scheme(scaling, _static_or("quark", of_inputs, _flag(inputs, "is_dynamic")))

    by_type = config.get("layer_type_quant_config") or {}
    default = read(by_type.get("Linear") or config["global_quant_config"])
    by_name = config.get("layer_quant_config") or {}
    own = {pattern: read(layer, pattern) for pattern, layer in by_name.items()}
    return lambda name, _: next(
        (own[pattern] for pattern in own if fnmatchcase(name, pattern)), default
    )


_METHODS = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fbgemm,
    "fp8": _fp8,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
    "mxfp8": _mxfp8,
    "modelopt": _modelopt,
    "quark": _quark,
    "torch_fp8": _own,
}


def described(config: Any) -> dict[str, Any]:
    """The quantization_config of a Hugging Face model's config, with one spelling of its method."""
    quantization = getattr(config, "quantization_config", None)
    quantization = quantization or getattr(config.get_text_config(), "quantization_config", None)
    if not quantization:
        raise ValueError(
            "the checkpoint's config has no quantization_config, so it is not quantised. Load it "
            "with transformers and pass it to torch_fp8.quantize_model."
        )
    method = str(quantization.get("quant_method")).lower().replace("compressed_", "compressed-")
    if method not in _METHODS:
        raise ValueError(
            f"the checkpoint's quant_method is {quantization.get('quant_method')}, but it must be "
            f"one of {', '.join(_METHODS)}"
        )
    return quantization | {"quant_method": method}


def read(config: Any) -> Schemes:
    """Also tries the fields that are read later, so that a fault in any of them shows at once."""
    quantization = described(config)
    method = quantization["quant_method"]
    try:
        is_left_wide(quantization, "")
        cache_scheme(quantization)
        return _METHODS[method](quantization)
    except re.error as error:
        raise ValueError(f"the checkpoint's config targets {error.pattern!r}: {error}") from error
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"the checkpoint's {method} config lacks or misstates {error}") from error


def is_left_wide(quantization: dict[str, Any], name: str) -> bool:
    """Whether the config lists this layer as not quantised. `load` goes by the tensors instead."""
    matches = [
        re.match(pattern[3:], name) if pattern.startswith("re:") else fnmatchcase(name, pattern)
        for field in ("ignore", "exclude", "exclude_modules")
        for pattern in _names(quantization, field)
    ]
    parts = _names(quantization, "modules_to_not_convert")
    return any(matches) or any(fnmatchcase(f".{name}.", f"*.{part}.*") for part in parts)


_FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}


def _strategy(layout: ScaleLayout, row_name: str) -> dict[str, Any]:
    """compressed-tensors calls a weight's row a channel, and an input's a token."""
    if layout.block_k is None:
        return {"strategy": row_name if layout.block_rows else "tensor"}
    if layout.block_rows != 1:
        return {"strategy": "block", "block_structure": [layout.block_rows, layout.block_k]}
    stored = {"scale_dtype": "torch.uint8"} if layout.dtype == torch.float8_e8m0fnu else {}
    return {"strategy": "group", "group_size": layout.block_k, **stored}


_FORMATS = {
    "mx": "mxfp8-quantized",
    "int8": "int-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "int4": "pack-quantized",
}


def _group(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    scaling = scheme.scaling
    kind = {
        "num_bits": 4 if scaling in GROUPS else 8,
        "type": "int" if scaling in ("int8", "int4") else "float",
        "symmetric": not scheme.zero_points,
    }
    layout = ScaleLayout("int4", 1, scheme.group) if scaling == "int4" else WEIGHT_LAYOUTS[scaling]
    weights = _strategy(layout, "channel")
    if scaling == "nvfp4":
        weights |= {"strategy": "tensor_group", "scale_dtype": str(layout.dtype)}
    inputs = scheme.inputs and _strategy({**LAYOUTS, STATIC: PER_TENSOR}[scheme.inputs], "token")
    return {
        "targets": targets,
        "format": "pack-quantized"
        if scheme.is_packed_int8
        else _FORMATS.get(scaling, "float-quantized"),
        "weights": {**kind, **weights, "dynamic": False},
        "input_activations": inputs and {**kind, **inputs, "dynamic": scheme.inputs != STATIC},
    }


def _has_fp8_cache(quantization: dict[str, Any]) -> bool:
    """ModelOpt has two ways to say otherwise, and Quark one."""
    algorithm, scheme = (quantization.get(f"kv_cache_{end}") for end in ("quant_algo", "scheme"))
    if isinstance(scheme, dict) and _kind(scheme) != _kind(_FLOAT8):
        return False
    if any(isinstance(each, str) and each.upper() != "FP8" for each in (algorithm, scheme)):
        return False
    layers = (
        layer
        for field in ("kv_cache_quant_config", "layer_quant_config")
        for layer in (quantization.get(field) or {}).values()
    )
    outputs = filter(None, (layer.get("output_tensors") for layer in layers))
    return all(_quark_dtype(each) == "fp8_e4m3" for each in outputs)


def cache_scheme(quantization: dict[str, Any]) -> dict[str, Any] | None:
    """How compressed-tensors describes a KV cache's scales. Other exporters have one a layer.
    None if those are for another type, as an FP8 cache might saturate with them."""
    own = quantization.get("quant_method") == "compressed-tensors"
    usual = {**_FLOAT8, "strategy": "tensor", "dynamic": False}
    return (own and quantization.get("kv_cache_scheme")) or (
        usual if _has_fp8_cache(quantization) else None
    )


def write(schemes: dict[str, Scheme], wide: list[str]) -> dict[str, Any]:
    """The quantization_config for layers with these names, and linear layers that stay wide."""
    kinds = list(dict.fromkeys(schemes.values()))
    groups = [
        _group(
            kind, [name for name in schemes if schemes[name] == kind] if kinds[1:] else ["Linear"]
        )
        for kind in kinds
    ]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": wide,
    }
