"""What importing the package does: register the operators, load kernels, read the tuning, and obey
the environment's variables."""

import importlib
import os
import warnings
from functools import partial

import torch

from torch_fp8 import _C, autograd, backend, fakes, libraries, reference
from torch_fp8.importing import after_import
from torch_fp8.override import override_scaled_mm
from torch_fp8.tuning import database, recording

# Modules that are slow to import, and the module of ours that plugs into each.
_PLUGINS = {
    "torch.distributed.tensor": "torch_fp8.sharding",
    "transformers.modeling_utils": "torch_fp8.integrations.transformers",
    "diffusers.models.modeling_utils": "torch_fp8.integrations.diffusers",
    "peft.tuners.tuners_utils": "torch_fp8.integrations.peft",
}


def _plug_into(name: str) -> None:
    """A release that a plugin does not fit must not stop a program that has no use for it."""
    try:
        importlib.import_module(_PLUGINS[name])
    except (ImportError, AttributeError) as error:
        warnings.warn(f"torch_fp8 does not support this version of {name}: {error}", stacklevel=1)


def start() -> None:
    _C.register_operators(backend.NAME != "reference")
    _C.set_vendor_use(backend.vendor_use())
    if backend.NAME == "reference":
        reference.register()
    fakes.register()
    autograd.register()
    libraries.load(torch.version.hip is not None, torch.version.cuda is not None)
    database.activate()
    for name in _PLUGINS:
        after_import(name, partial(_plug_into, name))

    if path := os.getenv("TORCH_FP8_RECORD"):
        recording.record_until_exit(path)
    switch = os.getenv("TORCH_FP8_OVERRIDE_SCALED_MM", "").strip().lower()
    if switch in ("1", "true", "yes", "enable", "enabled"):
        override_scaled_mm()
