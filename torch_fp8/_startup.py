"""What importing the package does: register the operators, load kernels and read the tuning."""

import os

import torch

from torch_fp8 import _C, autograd, fakes, libraries, reference
from torch_fp8.tuning import database

_BACKENDS = ("auto", "native", "reference")


def start() -> None:
    backend = os.getenv("TORCH_FP8_BACKEND", "").strip().lower() or "auto"
    if backend not in _BACKENDS:
        raise ValueError(
            f"TORCH_FP8_BACKEND is {backend!r}, but it must be one of {', '.join(_BACKENDS)}."
        )
    _C.register_operators(backend != "reference")
    if backend == "reference":
        reference.register()
    fakes.register()
    autograd.register()
    libraries.load(torch.version.hip is not None, torch.version.cuda is not None)
    database.activate()
