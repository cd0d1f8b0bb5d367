"""Scale layouts, and the recipes that give one to each operand of a product.

Operators, layers and files name both by strings, which `LAYOUTS` and `RECIPES` resolve. Sizes may
be symbolic.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from torch_fp8.formats import E2M1, INT4, ceil_div
from torch_fp8.four_bit import GROUPS, SCALE_DTYPES


@dataclass(frozen=True)
class ScaleLayout:
    """The block of a tensor of [..., rows, K] that shares one scale. None is a whole dimension."""

    name: str  # As `quantize` takes it.
    block_rows: int | None
    block_k: int | None
    dtype: torch.dtype = torch.float32

    def matrix_shape(self, rows: int, k: int) -> tuple[int, int]:
        """The shape of one matrix's scale. The last block along each dimension may be short."""
        return (
            1 if self.block_rows is None else ceil_div(rows, self.block_rows),
            1 if self.block_k is None else ceil_div(k, self.block_k),
        )

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the scale that `quantize` gives a tensor, which is at least 2-D."""
        if self.block_rows is None:
            return (1, 1)
        *leading, rows, k = (*[1] * (2 - len(shape)), *shape)
        return (*leading, *self.matrix_shape(rows, k))


PER_TENSOR = ScaleLayout("tensor", None, None)
PER_ROW = ScaleLayout("row", 1, None)
BLOCK_1X128 = ScaleLayout("1x128", 1, 128)
BLOCK_128X128 = ScaleLayout("128x128", 128, 128)
MX = ScaleLayout("mx", 1, 32, torch.float8_e8m0fnu)

LAYOUTS = {each.name: each for each in (PER_TENSOR, PER_ROW, BLOCK_1X128, BLOCK_128X128, MX)}

# A fused kernel finds only the scales whose blocks it holds whole: a norm has a row, and a GEMM's
# epilogue has a tile.
NORM_LAYOUTS = {each.name: each for each in (PER_ROW, BLOCK_1X128, MX)}
EPILOGUE_LAYOUTS = {each.name: each for each in (BLOCK_1X128, MX)}

_BLOCK_SIZES = sorted({each.block_k for each in LAYOUTS.values() if each.block_k}, reverse=True)


@dataclass(frozen=True)
class Recipe:
    """The scales of input[M, K] @ weight[N, K].T."""

    name: str  # As `convert` and the tuner take it.
    input: ScaleLayout
    weight: ScaleLayout


RECIPES = {
    each.name: each
    for each in (
        Recipe("tensor", PER_TENSOR, PER_TENSOR),
        Recipe("row", PER_ROW, PER_ROW),
        Recipe("block", BLOCK_1X128, BLOCK_128X128),
        Recipe("fine", BLOCK_1X128, BLOCK_1X128),
        Recipe("mx", MX, MX),
    )
}

# No checkpoint format that `save` writes and `load` reads has fine weights.
LAYER_RECIPES = {name: recipe for name, recipe in RECIPES.items() if name != "fine"}

# The recipes that `conv` takes.
CONV_SCALINGS = ("tensor", "row")

# The scalings of a `ScaledTensor`. An int4 checkpoint may have groups of another size.
WEIGHT_LAYOUTS = {
    **{name: recipe.weight for name, recipe in LAYER_RECIPES.items()},
    "int8": PER_ROW,
    **{name: ScaleLayout(name, 1, GROUPS[name], each) for name, each in SCALE_DTYPES.items()},
}
# The type of the codes, for the scalings that are not FP8.
CODE_DTYPES = {"int8": torch.int8, "mxfp4": E2M1, "nvfp4": E2M1, "int4": INT4}


def input_scaling_of(scaling: str, weight_only: bool) -> str | None:
    """4-bit weights run on the 16-bit instruction, so their inputs stay wide. `ScaledTensor` makes
    the one exception, which depends on the device."""
    if weight_only or scaling in GROUPS:
        return None
    return PER_ROW.name if scaling == "int8" else LAYER_RECIPES[scaling].input.name


def hidden_layout(input_scaling: str, is_packed: bool = False) -> ScaleLayout:
    """How the hidden rows of experts are scaled, if their input is scaled like this. `is_packed`
    says that the weight which they meet has 4 bits."""
    return MX if is_packed or input_scaling == MX.name else BLOCK_1X128


def block_size(size: int, scales: int) -> int:
    """How many consecutive elements share a scale, along a dimension of `size` with `scales`."""
    if scales == size:
        return 1
    if scales == 1:
        return size
    for block in _BLOCK_SIZES:
        if scales == ceil_div(size, block):
            return block
    counts = sorted({1, int(size), *(int(ceil_div(size, block)) for block in _BLOCK_SIZES)})
    raise ValueError(
        f"a scale has {scales} entries along a dimension of {size}, but it must have one of "
        f"{', '.join(map(str, counts))}. Is it transposed?"
    )
