"""`import torch` calls this through the `torch.backends` entry point, so that the override reaches
programs and workers that never import torch_fp8. It lies outside the package, which is slower to
import."""

import importlib
import os


def load() -> None:
    if os.getenv("TORCH_FP8_OVERRIDE_SCALED_MM"):
        importlib.import_module("torch_fp8")
