"""Reads from a checkpoint's config how each layer is quantised, and writes that as
compressed-tensors does."""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch

from torch_fp8.recipes import BLOCK_1X128, LAYOUTS, MX, PER_TENSOR, RECIPES, ScaleLayout

STATIC = "static"
_BLOCK = [RECIPES["block"].weight.block_rows, RECIPES["block"].weight.block_k]


class Scheme(NamedTuple):
    scaling: str  # Of the weight, by `convert`'s names.
    inputs: str | None  # A scaling of `quantize`, STATIC, or None for inputs that stay wide.


# The scheme of the layer with this name and class, or None if the config does not cover it.
Schemes = Callable[[str, str], Scheme | None]


class UnsupportedError(ValueError):
    def __init__(self, method: str, what: str) -> None:
        super().__init__(
            f"the checkpoint uses {method} with {what}, which torch_fp8 does not support"
        )


def _check_block(method: str, sizes: Any) -> str:
    if list(sizes or ()) != _BLOCK:
        raise UnsupportedError(method, f"blocks of {sizes} in place of {_BLOCK}")
    return "block"


def _tensors_arguments(arguments: dict[str, Any], role: str) -> str:
    """One side of a compressed-tensors scheme, as a scaling of `quantize`."""
    kind, bits = arguments.get("type", "int"), arguments.get("num_bits", 8)
    if (kind, bits) != ("float", 8) or not arguments.get("symmetric", True):
        raise UnsupportedError("compressed-tensors", f"{bits}-bit {kind} {role}")
    strategy, size = arguments.get("strategy") or "tensor", arguments.get("group_size")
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


def _static_or(method: str, scaling: str, dynamic: Any) -> str:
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
        scheme = Scheme(_tensors_arguments(group["weights"], "weights"), None)
        if inputs := group.get("input_activations"):
            scaling = _tensors_arguments(inputs, "inputs")
            scheme = scheme._replace(
                inputs=_static_or("compressed-tensors", scaling, inputs.get("dynamic"))
            )
        targets.update(dict.fromkeys(group["targets"], scheme))

    def of_layer(name: str, kind: str) -> Scheme | None:
        patterns = (t for t in targets if t.startswith("re:") and re.match(t[3:], name))
        return targets.get(name) or targets.get(next(patterns, kind))

    return of_layer


def _fp8(config: dict[str, Any]) -> Schemes:
    if (fmt := config.get("fmt") or "e4m3") != "e4m3":
        raise UnsupportedError("fp8", f"{fmt} weights")
    if (kind := config.get("expert_dtype") or "fp8") != "fp8":
        raise UnsupportedError("fp8", f"{kind} experts")
    sizes, static = config.get("weight_block_size"), config.get("activation_scheme") == "static"
    if list(sizes or ()) == [MX.block_rows, MX.block_k]:
        return lambda *_: Scheme("mx", STATIC if static else "mx")
    scaling = _check_block("fp8", sizes) if sizes else "tensor"
    return lambda *_: Scheme(scaling, STATIC if static else "1x128" if sizes else "row")


def _mxfp8(config: dict[str, Any]) -> Schemes:
    return _fp8(config | {"weight_block_size": [MX.block_rows, MX.block_k]})


def _own(config: dict[str, Any]) -> Schemes:
    """What `save_pretrained` wrote. Each weight has its own scheme beside it, and this is the usual
    one."""
    inputs = None if config["weight_only"] else RECIPES[config["scaling"]].input.name
    return lambda *_: Scheme(config["scaling"], inputs)


def _fbgemm(config: dict[str, Any]) -> Schemes:
    return lambda *_: Scheme("row", "row")


def _modelopt(config: dict[str, Any]) -> Schemes:
    known = {
        "FP8": Scheme("tensor", STATIC),
        "FP8_PER_CHANNEL_PER_TOKEN": Scheme("row", "row"),
        "FP8_PB_WO": Scheme("block", None),
        "MXFP8": Scheme("mx", "mx"),
    }
    if not (scheme := known.get(algorithm := str(config.get("quant_algo")).upper())):
        raise UnsupportedError("modelopt", f"quant_algo {algorithm}")
    if scheme.scaling == "block":
        _check_block("modelopt", [size] * 2 if (size := config.get("group_size")) else _BLOCK)
    return lambda *_: scheme


def _quark_side(side: Any, role: str) -> str:
    dtype = side.get("dtype") if isinstance(side, dict) else "several stages of"
    if dtype != "fp8_e4m3":
        raise UnsupportedError("quark", f"{dtype} {role}")
    scheme, size = side.get("qscheme"), side.get("group_size")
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


def _quark(config: dict[str, Any]) -> Schemes:
    for algorithm in config.get("algo_config") or ():
        for field in ("online_r1_rotation", "r4"):
            if algorithm.get(field):
                raise UnsupportedError("quark", f"an input_rotation at run time ({field})")

    def read(layer: dict[str, Any], pattern: str = "") -> Scheme:
        # Quark describes a KV cache by these layers' outputs, and the model's cache stays wide.
        if layer.get("output_tensors") and not pattern.endswith(("q_proj", "k_proj", "v_proj")):
            raise UnsupportedError("quark", "quantised output_tensors")
        if layer.get("bias"):
            raise UnsupportedError("quark", "quantised biases")
        scaling = _quark_side(layer["weight"], "weights")
        if not (inputs := layer.get("input_tensors")):
            return Scheme(scaling, None)
        return Scheme(
            scaling, _static_or("quark", _quark_side(inputs, "inputs"), inputs.get("is_dynamic"))
        )

    by_type = config.get("layer_type_quant_config") or {}
    default = read(by_type.get("Linear") or config["global_quant_config"])
    by_name = config.get("layer_quant_config") or {}
    own = {pattern: read(layer, pattern) for pattern, layer in by_name.items()}
    return lambda name, _: next(
        (own[pattern] for pattern in own if fnmatchcase(name, pattern)), default
    )


_METHODS = {
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fbgemm,
    "fp8": _fp8,
    "mxfp8": _mxfp8,
    "modelopt": _modelopt,
    "quark": _quark,
    "torch_fp8": _own,
}


def described(config: Any) -> dict[str, Any]:
    """The quantization_config of a Hugging Face model's config."""
    quantization = getattr(config, "quantization_config", None)
    quantization = quantization or getattr(config.get_text_config(), "quantization_config", None)
    if not quantization:
        raise ValueError(
            "the checkpoint's config has no quantization_config, so it is not FP8. Load it with "
            "transformers and pass it to torch_fp8.quantize_model."
        )
    return quantization


def read(config: Any) -> Schemes:
    quantization = described(config)
    method = str(quantization.get("quant_method")).lower().replace("compressed_", "compressed-")
    if method not in _METHODS:
        raise ValueError(
            f"the checkpoint's quant_method is {quantization.get('quant_method')}, but it must be "
            f"one of {', '.join(_METHODS)}"
        )
    try:
        return _METHODS[method](quantization)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"the checkpoint's {method} config lacks or misstates {error}") from error


_FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}


def _strategy(layout: ScaleLayout, row_name: str) -> dict[str, Any]:
    """compressed-tensors calls a weight's row a channel, and an input's a token."""
    if layout.block_k is None:
        return {"strategy": row_name if layout.block_rows else "tensor"}
    if layout.block_rows != 1:
        return {"strategy": "block", "block_structure": [layout.block_rows, layout.block_k]}
    stored = {"scale_dtype": "torch.uint8"} if layout.dtype == torch.float8_e8m0fnu else {}
    return {"strategy": "group", "group_size": layout.block_k, **stored}


def _group(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    weights = _strategy(RECIPES[scheme.scaling].weight, "channel")
    inputs = scheme.inputs and _strategy({**LAYOUTS, STATIC: PER_TENSOR}[scheme.inputs], "token")
    return {
        "targets": targets,
        "format": "mxfp8-quantized" if scheme.scaling == "mx" else "float-quantized",
        "weights": {**_FLOAT8, **weights, "dynamic": False},
        "input_activations": inputs and {**_FLOAT8, **inputs, "dynamic": scheme.inputs != STATIC},
    }


def cache_scheme(quantization: dict[str, Any]) -> dict[str, Any]:
    """How compressed-tensors describes a KV cache's scales. Other exporters have one a layer."""
    own = quantization.get("quant_method") == "compressed-tensors"
    usual = {**_FLOAT8, "strategy": "tensor", "dynamic": False}
    return (own and quantization.get("kv_cache_scheme")) or usual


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
