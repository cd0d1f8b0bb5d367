"""State dicts as plain tensors, for safetensors.

A `ScaledTensor` named `w` becomes `w`, `w.scale`, `w.recipe` and perhaps `w.input_scale` or
`w.global_scale`. The codes get a leading dimension of 1, so that a reader that knows nothing of the
scales fails on their shape and never takes them for values.
"""

import json
from collections.abc import Mapping

import torch
from torch import Tensor

from torch_fp8.formats import DTYPES, E2M1, FP8_DTYPES, NAMES
from torch_fp8.nn import blocks
from torch_fp8.nn.functional import Frozen, movable
from torch_fp8.nn.scaled_tensor import ScaledTensor, check_scaling
from torch_fp8.recipes import CODE_DTYPES, LAYOUTS, MX, WEIGHT_LAYOUTS

RECIPE = ".recipe"
SUFFIXES = ("", ".scale", ".input_scale", ".global_scale", RECIPE)

_VERSION = 1


def flatten(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The state dict with only plain tensors, which `unflatten` and `load_state_dict` take back."""
    flat, stored = {}, set()
    for name, tensor in state.items():
        if isinstance(tensor, ScaledTensor) and (
            not (tensor.is_whole or tensor.taps) or tensor.data_ptr() in stored
        ):
            tensor = tensor.clone()  # safetensors refuses tensors that share memory.
        if not isinstance(tensor, ScaledTensor):
            flat[name] = tensor
            continue
        stored.add(tensor.data_ptr())
        recipe: dict[str, object] = {
            "version": _VERSION,
            "scaling": tensor.scaling,
            "input_scaling": tensor.input_scaling,
            "transposed": tensor.transposed,
            "dtype": NAMES.get(tensor.dtype, "fp32"),
        }
        if tensor.taps:
            recipe["taps"] = tensor.taps
        scale = tensor.scale.view(torch.uint8) if tensor.scale.dtype == MX.dtype else tensor.scale
        text = torch.tensor(list(json.dumps(recipe).encode()), dtype=torch.uint8, device="cpu")
        parts = (movable(tensor.codes)[None], scale, tensor.input_scale, tensor.global_scale, text)
        for suffix, part in zip(SUFFIXES, parts, strict=True):
            if part is not None:
                flat[name + suffix] = part.contiguous()
    return flat


def flattened_names(names: Mapping[str, object] | set[str]) -> set[str]:
    """The `ScaledTensor`s that a flat state dict with these keys holds."""
    return {name.removesuffix(RECIPE) for name in names if name.endswith(RECIPE)}


def _check_scales(frozen: Frozen, scaling: str) -> None:
    scale, outer, (*stack, n, k) = frozen.scale, frozen.global_scale, frozen.shape
    layout = WEIGHT_LAYOUTS[scaling]
    if scaling in CODE_DTYPES and scale.dtype != layout.dtype:
        raise ValueError(f"its scale is {scale.dtype}, but {scaling} needs {layout.dtype}")
    rows, columns = (blocks.layout_of(frozen) if scaling == "int4" else layout).matrix_shape(n, k)
    if scale.shape not in ((*stack, rows, columns), (*stack, n, columns)):
        raise ValueError(f"a scale of {list(scale.shape)} does not fit {list(frozen.shape)}")
    if outer is not None and (outer.shape, outer.dtype) != ((*stack, n, 1), torch.float32):
        raise ValueError(f"a global scale of {list(outer.shape)} does not fit {list(frozen.shape)}")


def assemble(name: str, parts: Mapping[str, Tensor]) -> ScaledTensor:
    """`parts` has the keys that `flatten` gave the tensor."""
    try:
        recipe = json.loads(bytes(parts[name + RECIPE].tolist()))
        if recipe["version"] != _VERSION:
            raise ValueError(
                f"its format is version {recipe['version']}, and this reads {_VERSION}"
            )
        codes, scale = parts[name].squeeze(0), parts[f"{name}.scale"]
        scaling, inputs, dtype = recipe["scaling"], recipe["input_scaling"], DTYPES[recipe["dtype"]]
        check_scaling(scaling)
        own = CODE_DTYPES.get(scaling)
        codes = codes.view(E2M1) if own == E2M1 and codes.dtype == torch.uint8 else codes
        if codes.dtype not in ((own,) if own else FP8_DTYPES) or inputs not in (None, *LAYOUTS):
            raise ValueError(f"its codes are {codes.dtype} and its inputs are scaled by {inputs}")
        scale = scale.view(MX.dtype) if scale.dtype == torch.uint8 else scale
        outer = parts[f"{name}.global_scale"] if scaling == "nvfp4" else None
        frozen = Frozen(codes, scale, inputs, parts.get(f"{name}.input_scale"), outer)
        _check_scales(frozen, scaling)
        weight = ScaledTensor.from_quantized(frozen, scaling, dtype, recipe["transposed"])
        return weight.as_filters(recipe["taps"]) if "taps" in recipe else weight
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot read the quantised weight {name}: {cause}") from error


def unflatten(flat: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `flatten`."""
    names = flattened_names(flat)
    extras = {name + suffix for name in names for suffix in SUFFIXES[1:]}
    state = {name: tensor for name, tensor in flat.items() if name not in extras}
    return state | {name: assemble(name, flat) for name in names}
