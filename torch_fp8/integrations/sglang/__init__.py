"""The plugin for SGLang. This module imports nothing of SGLang's.

SGLang's own `plugin_hook` would import each target at once, in every process, and so initialise
the GPU in the launcher too.
"""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch_fp8
from torch_fp8.integrations.serving.host import Host

HOST = Host("SGLang", "sglang")


def _hook_linear(fp8_utils: ModuleType) -> None:
    importlib.import_module(f"{__name__}.linear").install(fp8_utils)


def _hook_experts(fused_moe: ModuleType) -> None:
    importlib.import_module(f"{__name__}.experts").install(fused_moe)


def _hook_batch_invariance(module: ModuleType) -> None:
    def enable(original: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        torch_fp8.batch_invariant()
        original(*arguments, **keywords)

    HOST.wrap(module.enable_batch_invariant_mode, enable)


def register() -> None:
    """SGLang calls this in each of its processes, through the `sglang.srt.plugins` entry point."""
    HOST.enter(
        {
            "sglang.srt.layers.quantization.fp8_utils": _hook_linear,
            "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe": _hook_experts,
            "sglang.srt.batch_invariant_ops.batch_invariant_ops": _hook_batch_invariance,
        }
    )
