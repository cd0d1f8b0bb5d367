"""What importing the package does: register the operators, load kernels, read the tuning, and obey
the environment's variables."""

import importlib
import importlib.machinery
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from torch_fp8 import _C, autograd, backend, fakes, libraries, reference
from torch_fp8.override import override_scaled_mm
from torch_fp8.tuning import database, recording

_DTENSOR = "torch.distributed.tensor"


class _AfterDTensor:
    """Adds the sharding rules when a program imports DTensor, which is slow to import."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != _DTENSOR:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_add_rules(module: ModuleType) -> None:
            execute(module)
            importlib.import_module("torch_fp8.sharding")

        spec.loader.exec_module = execute_and_add_rules
        return spec


def start() -> None:
    _C.register_operators(backend.NAME != "reference")
    _C.set_vendor_use(backend.vendor_use())
    if backend.NAME == "reference":
        reference.register()
    fakes.register()
    autograd.register()
    libraries.load(torch.version.hip is not None, torch.version.cuda is not None)
    database.activate()
    if _DTENSOR in sys.modules:
        importlib.import_module("torch_fp8.sharding")
    else:
        sys.meta_path.insert(0, _AfterDTensor())

    if path := os.getenv("TORCH_FP8_RECORD"):
        recording.record_until_exit(path)
    switch = os.getenv("TORCH_FP8_OVERRIDE_SCALED_MM", "").strip().lower()
    if switch in ("1", "true", "yes", "enable", "enabled"):
        override_scaled_mm()
