"""The plugin for vLLM. This module imports nothing of vLLM's."""

import importlib
from types import ModuleType

from torch_fp8 import devices, libraries
from torch_fp8.integrations.serving.host import VARIABLE, Host

HOST = Host("vLLM", "vllm")


def _key_compiled_graphs(envs: ModuleType) -> None:
    """vLLM loads a cached graph without tracing the model again. The key covers the variables in
    this table, and without ours a graph could be replayed on weights laid out for other kernels."""
    state = f"{HOST.mode}, {devices.versions()}, {libraries.gpu_targets()}"
    envs.environment_variables[VARIABLE] = lambda: state


def _pass_variables_to_ray(ray_env: ModuleType) -> None:
    ray_env.DEFAULT_ENV_VAR_PREFIXES.add("TORCH_FP8_")


def _hook_linear(_: ModuleType) -> None:
    # A release that changes one family's hooks leaves us the others.
    for family in ("fp8", "fp4", "integer"):
        with HOST.stepping_aside():
            importlib.import_module(f"{__name__}.{family}_linear").install()


def _hook_experts(oracle: ModuleType) -> None:
    importlib.import_module(f"{__name__}.expert_selection").install(oracle)


def _name_attention(registry: ModuleType) -> None:
    importlib.import_module(f"{__name__}.attention_name").install(registry)


def _hook_attention(layers: ModuleType) -> None:
    importlib.import_module(f"{__name__}.attention_selection").install(layers)


def register() -> None:
    """vLLM calls this in each of its processes, through the `vllm.general_plugins` entry point."""
    HOST.enter(
        {
            "vllm.envs": _key_compiled_graphs,
            "vllm.ray.ray_env": _pass_variables_to_ray,
            "vllm.model_executor.kernels.linear": _hook_linear,
            "vllm.model_executor.layers.fused_moe.oracle.fp8": _hook_experts,
            "vllm.model_executor.layers.fused_moe.oracle.mxfp8": _hook_experts,
            "vllm.model_executor.layers.fused_moe.oracle.mxfp4": _hook_experts,
            "vllm.model_executor.layers.fused_moe.oracle.nvfp4": _hook_experts,
            "vllm.model_executor.layers.fused_moe.oracle.int_wna16": _hook_experts,
            "vllm.v1.attention.backends.registry": _name_attention,
            "vllm.model_executor.layers.attention": _hook_attention,
        }
    )
