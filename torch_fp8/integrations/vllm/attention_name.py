"""The name by which `--attention-backend` selects our back end."""

import importlib
from types import ModuleType
from typing import Any

from torch_fp8.integrations.vllm import register

NAME = "TORCH_FP8"
REGISTRY = "vllm.v1.attention.backends.registry"


def _unpickle() -> Any:
    registry = importlib.import_module(REGISTRY)
    register()
    return registry.AttentionBackendEnum[NAME]


def install(registry: ModuleType) -> None:
    registry.register_backend(NAME, f"{__package__}.attention.TorchFp8AttentionBackend")
    # A spawned process unpickles its configuration, with this member, before it loads any plugin.
    registry.AttentionBackendEnum[NAME].__reduce_ex__ = lambda _: (_unpickle, ())
