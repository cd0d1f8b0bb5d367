"""Decides which of vLLM's layers of experts are ours.

vLLM's own hook, `Platform.get_moe_backends`, comes ahead of all its kernels and covers neither
MXFP8 nor 4 bits. So its selectors are wrapped instead.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch_fp8.integrations.serving.host import Unsupported
from torch_fp8.integrations.vllm import HOST, schemes

Choice = tuple[Any, Any]  # A member of the selector's back ends, and a class of experts.

_KEYS = ("weight_key", "activation_key")
# These only choose among vLLM's own kernels.
_PREFERENCES = ("allow_vllm_cutlass", "prefer_native_bf16", "allow_tile_padding")
# For each of vLLM's modules: its selectors, and the keys that each takes after the configuration.
_SELECTORS: dict[str, dict[str, tuple[str, ...]]] = {
    "fp8": {"select_fp8_moe_backend": _KEYS},
    "mxfp8": {"select_mxfp8_moe_backend": ()},
    "nvfp4": {"select_nvfp4_moe_backend": _KEYS},
    "mxfp4": {
        "select_mxfp4_moe_backend": ("activation_key",),
        "select_deepseek_v4_mxfp4_moe_backend": (),
    },
    "int_wna16": {
        "select_wna16_moe_backend": ("weight_key", "quant_config", "may_have_zp", "may_have_bias")
    },
}
_FAMILIES = {"fp8": "fp8", "mxfp8": "fp8", "nvfp4": "fp4", "mxfp4": "fp4", "int_wna16": "integer"}


def _yields_to_ours(choice: Choice) -> bool:
    backend, experts = choice
    # A class with no back end stands in for a layer that is only read, to be quantised again.
    if backend.name == "NONE":
        return experts is None
    return backend.name == "EMULATION" or schemes.goes_first()


def _our_choice(kind: str, given: dict[str, Any], theirs: Choice | None) -> Choice | None:
    """`given` holds a selector's arguments."""
    with HOST.stepping_aside():
        if given["config"].moe_backend != "auto" or (theirs and not _yields_to_ours(theirs)):
            return None
        # The selectors' modules are imported while vLLM's own experts are still incomplete.
        ours = importlib.import_module(f"{__package__}.{_FAMILIES[kind]}_experts")
        choose: Callable[..., Choice] = getattr(ours, f"choose_{kind}")
        try:
            return choose(**{name: given[name] for name in given if name not in _PREFERENCES})
        except Unsupported as error:
            HOST.say_once(f"leaves experts to vLLM, because it does not take {error}")
    return None


def _select(kind: str, original: Callable[..., Choice], *arguments: Any, **keywords: Any) -> Choice:
    given = inspect.signature(original).bind(*arguments, **keywords).arguments
    try:
        theirs = original(*arguments, **keywords)
    except (NotImplementedError, ValueError):
        if ours := _our_choice(kind, given, None):
            return ours
        raise
    return _our_choice(kind, given, theirs) or theirs


def install(oracle: ModuleType) -> None:
    """`oracle` is the module that selects for one format."""
    kind = oracle.__name__.rpartition(".")[2]
    for name, keys in _SELECTORS[kind].items():
        selector = getattr(oracle, name)
        names = set(inspect.signature(selector).parameters).difference(_PREFERENCES)
        if names != {"config", *keys}:
            raise TypeError(f"{name} takes {', '.join(sorted(names))}")
        HOST.wrap(selector, functools.partial(_select, kind))
