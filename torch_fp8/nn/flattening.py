"""State dicts as plain tensors, for safetensors.

A `ScaledTensor` named `w` becomes `w`, `w.scale`, `w.recipe` and perhaps `w.input_scale`. The codes
get a leading dimension of 1, so that a reader that knows nothing of the scales fails on their shape
and never takes them for values.
"""

import json
from collections.abc import Mapping

import torch
from torch import Tensor

from torch_fp8.formats import DTYPES, FP8_DTYPES, NAMES
from torch_fp8.nn.functional import Frozen
from torch_fp8.nn.scaled_tensor import ScaledTensor, check_scaling
from torch_fp8.recipes import LAYOUTS, MX, RECIPES

RECIPE = ".recipe"
SUFFIXES = ("", ".scale", ".input_scale", RECIPE)

_VERSION = 1


def flatten(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The state dict with only plain tensors, which `unflatten` and `load_state_dict` take back."""
    flat, stored = {}, set()
    for name, tensor in state.items():
        if isinstance(tensor, ScaledTensor) and (
            not tensor.is_whole or tensor.data_ptr() in stored
        ):
            tensor = tensor.clone()  # safetensors refuses tensors that share memory.
        if not isinstance(tensor, ScaledTensor):
            flat[name] = tensor
            continue
        stored.add(tensor.data_ptr())
        recipe = {
            "version": _VERSION,
            "scaling": tensor.scaling,
            "input_scaling": tensor.input_scaling,
            "transposed": tensor.transposed,
            "dtype": NAMES.get(tensor.dtype, "fp32"),
        }
        scale = tensor.scale.view(torch.uint8) if tensor.scale.dtype == MX.dtype else tensor.scale
        text = torch.tensor(list(json.dumps(recipe).encode()), dtype=torch.uint8, device="cpu")
        parts = (tensor.codes[None], scale, tensor.input_scale, text)
        for suffix, part in zip(SUFFIXES, parts, strict=True):
            if part is not None:
                flat[name + suffix] = part.contiguous()
    return flat


def flattened_names(names: Mapping[str, object] | set[str]) -> set[str]:
    """The `ScaledTensor`s that a flat state dict with these keys holds."""
    return {name.removesuffix(RECIPE) for name in names if name.endswith(RECIPE)}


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
        if codes.dtype not in FP8_DTYPES or (inputs is not None and inputs not in LAYOUTS):
            raise ValueError(f"its codes are {codes.dtype} and its inputs are scaled by {inputs}")
        scale = scale.view(MX.dtype) if scale.dtype == torch.uint8 else scale
        *stack, n, k = codes.shape
        rows, columns = RECIPES[scaling].weight.matrix_shape(n, k)
        if scale.shape not in ((*stack, rows, columns), (*stack, n, columns)):
            raise ValueError(f"a scale of {list(scale.shape)} does not fit {list(codes.shape)}")
        frozen = Frozen(codes, scale, inputs, parts.get(f"{name}.input_scale"))
        return ScaledTensor.from_quantized(frozen, scaling, dtype, recipe["transposed"])
    except (KeyError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot read the quantised weight {name}: {cause}") from error


def unflatten(flat: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `flatten`."""
    names = flattened_names(flat)
    extras = {name + suffix for name in names for suffix in SUFFIXES[1:]}
    state = {name: tensor for name, tensor in flat.items() if name not in extras}
    return state | {name: assemble(name, flat) for name in names}
