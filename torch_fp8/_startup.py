"""What importing the package does: register the operators, load kernels, read the tuning, and obey
the environment's variables."""

import importlib
import os
import warnings
from functools import partial

import torch

from torch_fp8 import (
    _C,
    attention_reference,
    autograd,
    backend,
    dequantize_operator,
    fakes,
    four_bit,
    libraries,
    linear_operator,
    reference,
    window_reference,
)
from torch_fp8.fusion import pair_operator
from torch_fp8.importing import after_import
from torch_fp8.invariance import batch_invariant
from torch_fp8.nn import eager
from torch_fp8.override import override_scaled_mm
from torch_fp8.tuning import database, recording

# Modules that are slow to import, and the modules of ours that plug into each.
_PLUGINS = {
    "torch._inductor.fx_passes.post_grad": ["fusion.inductor"],
    "torch.distributed.tensor": ["sharding"],
    "transformers.modeling_utils": [
        "integrations.transformers",
        "integrations.transformers_attention",
    ],
    "transformers.integrations.moe": ["integrations.experts"],
    "diffusers.models.modeling_utils": ["integrations.diffusers"],
    "peft.tuners.tuners_utils": ["integrations.peft"],
}
if torch.__version__.startswith("2.11."):
    _PLUGINS["torch._functorch._aot_autograd.runtime_wrappers"] = ["fusion.unwrapping"]


def _plug_into(name: str) -> None:
    """A release that a plugin does not fit must not stop a program that has no use for it."""
    try:
        for plugin in _PLUGINS[name]:
            importlib.import_module(f"torch_fp8.{plugin}")
    except (ImportError, AttributeError) as error:
        warnings.warn(f"torch_fp8 does not support this version of {name}: {error}", stacklevel=1)


def _is_on(variable: str) -> bool:
    return os.getenv(variable, "").strip().lower() in ("1", "true", "yes", "enable", "enabled")


def start() -> None:
    _C.register_operators(backend.NAME != "reference")
    _C.set_vendor_use(backend.vendor_use())
    if backend.NAME == "reference":
        reference.register()
        attention_reference.register()
        window_reference.register()
    fakes.register()
    autograd.register()
    dequantize_operator.register()
    linear_operator.register()
    eager.register()
    pair_operator.register()
    four_bit.register()
    libraries.load(torch.version.hip is not None, torch.version.cuda is not None)
    database.activate()
    for name in _PLUGINS:
        after_import(name, partial(_plug_into, name))

    if path := os.getenv("TORCH_FP8_RECORD"):
        recording.record_until_exit(path)
    if _is_on("TORCH_FP8_BATCH_INVARIANT"):
        batch_invariant()
    if _is_on("TORCH_FP8_OVERRIDE_SCALED_MM"):
        override_scaled_mm()
