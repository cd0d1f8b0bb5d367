"""The element types, and their short names."""

import torch

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
HALF_DTYPES = (torch.float16, torch.bfloat16)
# Each holds two codes in an element.
E2M1, INT4 = torch.float4_e2m1fn_x2, torch.uint8
FOUR_BIT_DTYPES = (E2M1, INT4)

DTYPES = {
    "e4m3fn": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e4m3fnuz": torch.float8_e4m3fnuz,
    "e5m2fnuz": torch.float8_e5m2fnuz,
    "int8": torch.int8,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "e2m1": E2M1,
    "int4": INT4,
    "int32": torch.int32,
}
FLOAT_DTYPES = (*FP8_DTYPES, *HALF_DTYPES, torch.float32)
NAMES = {dtype: name for name, dtype in DTYPES.items()}


def short_name(text: str) -> str:
    """Accepts `e4m3fn`, `float8_e4m3fn` and `torch.float8_e4m3fn`, in any case."""
    wanted = text.strip().lower().removeprefix("torch.")
    for name, dtype in DTYPES.items():
        if wanted in (name, str(dtype).removeprefix("torch.")):
            return name
    raise ValueError(f"{text!r} is not a type. The types are {', '.join(DTYPES)}.")


def e4m3_like(dtype: torch.dtype) -> torch.dtype:
    """The e4m3 type of the same encoding, OCP or FNUZ."""
    is_fnuz = dtype in (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
    return torch.float8_e4m3fnuz if is_fnuz else torch.float8_e4m3fn


def half_like(dtype: torch.dtype) -> torch.dtype:
    """The type itself if it has 16 bits, and otherwise bf16."""
    return dtype if dtype in HALF_DTYPES else torch.bfloat16


def default_out_dtype(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    return a if a in HALF_DTYPES else half_like(b)


def packing(dtype: torch.dtype) -> int:
    """How many values one element holds."""
    return 2 if dtype in FOUR_BIT_DTYPES else 1


def ceil_div(size: int, block: int) -> int:
    return (size + block - 1) // block


def __getattr__(name: str) -> dict[str, tuple[object, object]]:
    """Two released tables, which `recipes` has replaced."""
    if name not in ("BLOCKS", "LAYER_SCALINGS"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from torch_fp8.recipes import LAYER_RECIPES, LAYOUTS

    if name == "BLOCKS":
        return {
            key: (each.block_rows, each.block_k) for key, each in LAYOUTS.items() if each.block_k
        }
    return {key: (each.input.name, each.weight.name) for key, each in LAYER_RECIPES.items()}
