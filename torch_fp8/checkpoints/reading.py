"""Reads each quantised weight of a checkpoint together with its scales."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from torch_fp8.checkpoints import packed
from torch_fp8.checkpoints.schemes import STATIC, Scheme
from torch_fp8.checkpoints.tensors import Lazy, Tensors
from torch_fp8.nn import selection
from torch_fp8.nn.functional import Frozen
from torch_fp8.nn.scaled_tensor import ScaledTensor
from torch_fp8.recipes import LAYOUTS, MX, RECIPES, ScaleLayout

_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "scale_weight", "scale", "scale_inv")
_INPUT_SCALES = ("input_scale", "activation_scale", "scale_input")
_ZERO_POINTS = ("weight_zero_point", "input_zero_point")
_EXPERT = re.compile(r"(?<=experts)\.\d+(?=\.)")


class Use(NamedTuple):
    """How the model multiplies by a weight."""

    scheme: Scheme
    transposed: bool  # The file has it as [..., in, out].
    turned: bool = False  # The model has it the other way round, and no conversion will turn it.


def _beside(name: str, suffixes: Iterable[str]) -> list[str]:
    """A layer's tensors are its children. Joined experts have theirs as siblings."""
    layer, _, last = name.rpartition(".")
    stem = f"{layer}." * bool(layer) if last == "weight" else f"{name}_"
    return [stem + suffix for suffix in suffixes]


def is_weight_scale(name: str) -> bool:
    """By the names that no wide model uses."""
    return name.endswith(("weight_scale", "_scale_inv", ".scale_weight", ".qzeros", "_proj_scales"))


def has_scale(tensors: Tensors, name: str) -> bool:
    return any(each in tensors for each in _beside(name, _WEIGHT_SCALES))


def has_input_scale(tensors: Tensors, name: str) -> bool:
    return any(each in tensors for each in _beside(name, _INPUT_SCALES))


def _fitted(scale: Tensor, codes: Tensor, layout: ScaleLayout, transposed: bool) -> Tensor | None:
    """The scale as [..., rows, columns] over codes of [..., N, K], if it has that layout."""
    stack, matrix = codes.shape[:-2], layout.matrix_shape(*codes.shape[-2:])
    scale = scale.view(MX.dtype) if scale.dtype == torch.uint8 else scale
    if layout is MX and scale.dtype != MX.dtype:
        return None
    scale = scale if layout is MX else scale.float()
    if scale.numel() == 1 and matrix == (1, 1):
        return scale.reshape(1, 1).expand(*stack, 1, 1).contiguous()
    stored = (*stack, *(matrix[::-1] if transposed else matrix))
    if [size for size in scale.shape if size != 1] != [size for size in stored if size != 1]:
        return None
    if scale.dim() == len(stored) and scale.shape != stored and codes.shape[-1] == codes.shape[-2]:
        return None  # It runs along the other side of a square weight.
    return (scale.reshape(stored).mT if transposed else scale.reshape(stored)).contiguous()


def _quantized(
    name: str, codes: Tensor, scale: Tensor, static: Tensor | None, use: Use, dtype: torch.dtype
) -> Tensor:
    scaling, inputs, *_ = use.scheme
    layout = RECIPES[scaling].weight
    matrices = codes.mT.contiguous() if use.transposed else codes
    if (fitted := _fitted(scale, matrices, layout, use.transposed)) is None:
        needed = [*codes.shape[:-2], *layout.matrix_shape(*matrices.shape[-2:])]
        raise ValueError(
            f"the scale of {name.removesuffix('.weight')} is {list(scale.shape)}, but {scaling} "
            f"scaling of a weight of {list(matrices.shape)} needs {needed} in {layout.dtype}"
        )
    if not fitted.float().isfinite().all():
        raise ValueError(f"the scale of {name} holds NaN or infinity")
    frozen = Frozen(matrices, fitted, "tensor" if inputs == STATIC else inputs, static)
    return ScaledTensor.from_quantized(frozen, scaling, dtype, use.transposed != use.turned)


def _widened(name: str, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """A tensor that no FP8 kernel takes, such as an embedding or a convolution's weight."""
    rows = codes.reshape(len(codes) if codes.dim() else 1, -1)
    for layout in LAYOUTS.values():
        if (fitted := _fitted(scale, rows, layout, False)) is not None:
            frozen = Frozen(rows, fitted, None, None)
            return ScaledTensor.from_quantized(frozen, "row", dtype).dequantize().view(codes.shape)
    raise ValueError(
        f"{name} is {list(codes.shape)}, and its scale of {list(scale.shape)} does not fit it"
    )


def _static_scales(tensors: Tensors, uses: Mapping[str, Use | None]) -> dict[str, Tensor]:
    """An expert that calibration never reached has no usable scale. It gets 0 here, and then the
    largest of its layer's, which the experts share."""
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, use in uses.items():
        stored = tensors.take_any(*_beside(name, _INPUT_SCALES))
        if use is None or use.scheme.inputs != STATIC:
            continue
        scale = None if stored is None else stored.read().float().flatten()
        if scale is None or len(scale) not in (
            1,
            *(tensors.shape(name)[:-2] if name in tensors else ()),
        ):
            raise ValueError(f"{name} has static inputs, but no input_scale of one element")
        layers[_EXPERT.sub("", name)][name] = scale.nan_to_num(0, 0, 0).amax(0, True).clamp(min=0)
    for scales in layers.values():
        if not any(scales.values()):
            raise ValueError(f"the input_scale of {min(scales)} is not a positive number")
    return {name: scale for scales in layers.values() for name, scale in scales.items()}


def packed_weights(tensors: Tensors) -> dict[str, tuple[str, str]]:
    """For each weight that may be 4-bit or int8, the key of its codes, and the end of that key."""
    found = {}
    for key in filter(tensors.is_integer, tensors.names()):
        layer, _, last = key.rpartition(".")
        if last in ("weight", "weight_packed", "qweight"):
            found[f"{layer}.weight"] = key, last
        elif last.endswith("_blocks"):
            found[key.removesuffix("_blocks")] = key, "blocks"
        elif last.endswith("_proj"):
            found[key] = key, "weight"
    return found


def refuse_bare_codes(tensors: Tensors, is_wide: Callable[[str], bool]) -> None:
    """A cast would take them for values. `check_unused` refuses those that have a scale."""
    for key, end in packed_weights(tensors).values():
        if end == "weight" and is_wide(key) and not has_scale(tensors, key):
            raise ValueError(f"{key} holds integers, but the model needs floats there")


def _take_packed(
    tensors: Tensors,
    name: str,
    codes: tuple[str, str],
    use: Use,
    static: Tensor | None,
    dtype: torch.dtype,
) -> Lazy:
    (key, last), scheme = codes, use.scheme
    if len(tensors.shape(key)) != (4 if last == "blocks" else 2):
        raise ValueError(
            f"{key} is {tensors.shape(key)}, but torch_fp8 reads {scheme.scaling} experts only one "
            "by one, or joined as gpt-oss was released"
        )
    ends = packed.names_of(scheme)
    keys = dict(zip(ends, _beside(name, ends), strict=True)) | {last: key}
    parts = {end: tensors.take(each) for end, each in keys.items() if each in tensors}
    for each in _beside(name, ("input_zero_point", "input_global_scale")):
        stored = tensors.take_any(each)  # Inputs that stay wide have no use for either.
        if stored and scheme.inputs and stored.read().any():
            raise ValueError(f"{each} is not zero, and torch_fp8 takes only symmetric int8")

    def read() -> Tensor:
        try:
            frozen = packed.read({end: part.read() for end, part in parts.items()}, scheme)
        except (KeyError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"cannot read {key} as {scheme.scaling}: {cause}") from error
        inputs = "tensor" if scheme.inputs == STATIC else scheme.inputs
        frozen = frozen._replace(input_scaling=inputs, input_scale=static)
        return ScaledTensor.from_quantized(frozen, scheme.scaling, dtype, use.turned)

    return Lazy(read, True)


def take_packed(
    tensors: Tensors, use_of: Callable[[str], Use | None], dtype: torch.dtype
) -> dict[str, Lazy]:
    """The 4-bit and int8 weights, by the names that they would have in a wide checkpoint."""
    weights, uses = packed_weights(tensors), {}
    for name, (key, _) in weights.items():
        if (use := use_of(name)) and not use.scheme.is_fp8:
            uses[name] = use
        elif use and not has_scale(tensors, name):  # `check_unused` refuses any other layer's.
            raise ValueError(f"{key} holds integers, but the config says that it is FP8")
    statics = _static_scales(tensors, uses)
    return {
        name: _take_packed(tensors, name, weights[name], use, statics.get(name), dtype)
        for name, use in uses.items()
    }


def take_all(
    tensors: Tensors,
    use_of: Callable[[str], Use | None],
    dtype: torch.dtype,
    unscaled: bool = False,
) -> dict[str, Lazy]:
    """Every tensor by its name in the file, with each FP8 weight's scales folded into it.

    Args:
        use_of: None for a weight that is to be wide.
        unscaled: take an FP8 tensor that has no scale as it is.
    """
    uses = {name: use_of(name) for name in tensors.names() if tensors.is_fp8(name)}
    statics = _static_scales(tensors, uses)

    def take(name: str, use: Use | None) -> Lazy:
        if use and not use.scheme.is_fp8:
            raise ValueError(f"{name} is FP8, but the config says {use.scheme.scaling}")
        codes, scale = tensors.take(name), tensors.take_any(*_beside(name, _WEIGHT_SCALES))
        if scale is None and not unscaled and (use or name.endswith("weight")):
            raise ValueError(f"{name} is FP8, but the checkpoint has no weight_scale for it")
        for key in _beside(name, _ZERO_POINTS):
            if key in tensors and tensors.take(key).read().float().any():
                raise ValueError(f"{key} is not zero, and torch_fp8 takes only symmetric FP8")
        stored = scale or Lazy(lambda: torch.ones(1))
        if use is None:
            return Lazy(lambda: _widened(name, codes.read(), stored.read(), torch.float32))
        static = statics.get(name)
        return Lazy(lambda: _quantized(name, codes.read(), stored.read(), static, use, dtype), True)

    taken = {name: take(name, use) for name, use in uses.items()}
    return taken | {name: tensors.take(name) for name in tensors.names()}


def _is_for_a_leaf(modules: dict[str, Module], name: str) -> bool:
    """As a norm's bias is, or the scales that smoothing adds to an activation."""
    parent, _, attribute = name.rpartition(".")
    module = modules.get(parent)
    if module is None or module._modules or isinstance(module, torch.nn.Identity):
        return False
    return attribute not in (*module._buffers, "num_batches_tracked")


def check_unused(model: Module, names: Iterable[str]) -> list[str]:
    """Refuses a tensor that belongs to one of the model's layers, and so would change its result.
    Returns the others, but for input scales, which a wide layer has no use for."""
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {
        name
        for name, module in modules.items()
        if selection.matrices_of(module) or getattr(module._parameters.get("weight"), "ndim", 0) > 1
    }
    for name in (unused := sorted(names)):
        parts = name.split(".")
        is_in_layer = any(".".join(parts[:end]) in layers for end in range(len(parts)))
        if (is_in_layer or _is_for_a_leaf(modules, name)) and parts[-1] not in _INPUT_SCALES:
            cause = "its weight is not FP8" if parts[-1] in _WEIGHT_SCALES else "it is unknown"
            raise ValueError(f"the checkpoint has {name}, which cannot be applied because {cause}")
    return [name for name in unused if not name.endswith(_INPUT_SCALES)]
