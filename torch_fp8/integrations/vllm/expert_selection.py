"""Decides which of vLLM's layers of experts are ours.

vLLM's own hook, `Platform.get_moe_backends`, comes ahead of all its kernels and does not cover
MXFP8. So its two selectors are wrapped instead.
"""

import importlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch_fp8.integrations.serving.host import Unsupported
from torch_fp8.integrations.vllm import HOST, schemes

Choice = tuple[Any, Any]  # A member of `Fp8MoeBackend`, and a class of experts.
_KEYS = ("weight_key", "activation_key")


def _yields_to_ours(choice: Choice) -> bool:
    backend, experts = choice
    # A class with no back end stands in for a layer that is only read, to be quantised again.
    if backend.name == "NONE":
        return experts is None
    return backend.name == "EMULATION" or schemes.goes_first()


def _our_choice(given: dict[str, Any], theirs: Choice | None) -> Choice | None:
    """`given` holds a selector's arguments. The one for MXFP8 takes no keys."""
    with HOST.stepping_aside():
        if given["config"].moe_backend != "auto" or (theirs and not _yields_to_ours(theirs)):
            return None
        # The selectors' modules are imported while vLLM's own experts are still incomplete.
        experts = importlib.import_module(f"{__package__}.experts")
        keys = [given[name] for name in _KEYS if name in given] or experts.MX_KEYS
        try:
            return experts.choose(given["config"], *keys)
        except Unsupported as error:
            HOST.say_once(f"leaves experts to vLLM, because it does not take {error}")
    return None


def _select(original: Callable[..., Choice], *arguments: Any, **keywords: Any) -> Choice:
    given = inspect.signature(original).bind(*arguments, **keywords).arguments
    try:
        theirs = original(*arguments, **keywords)
    except (NotImplementedError, ValueError):
        if ours := _our_choice(given, None):
            return ours
        raise
    return _our_choice(given, theirs) or theirs


def install(oracle: ModuleType) -> None:
    """`oracle` is the module that selects for FP8, or the one for MXFP8."""
    kind = oracle.__name__.rpartition(".")[2]
    selector = getattr(oracle, f"select_{kind}_moe_backend")
    names = set(inspect.signature(selector).parameters) - {"allow_vllm_cutlass"}
    if names != ({"config"} if kind == "mxfp8" else {"config", *_KEYS}):
        raise TypeError(f"{selector.__name__} takes {', '.join(sorted(names))}")
    HOST.wrap(selector, _select)
