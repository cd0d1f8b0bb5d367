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


def _our_choice(config: Any, keys: tuple[Any, Any] | None) -> Choice | None:
    """`keys` describe the weights and the inputs, and are None for MXFP8."""
    with HOST.stepping_aside():
        # The selectors' modules are imported while vLLM's own experts are still incomplete.
        experts = importlib.import_module(f"{__package__}.experts")
        try:
            return experts.choose(config, *(keys or experts.MX_KEYS))
        except Unsupported as error:
            HOST.say_once(f"leaves experts to vLLM, because it does not take {error}")
    return None


def _select(original: Callable[..., Choice], *arguments: Any, **keywords: Any) -> Choice:
    given = inspect.signature(original).bind(*arguments, **keywords).arguments
    config = given["config"]
    keys = (given["weight_key"], given["activation_key"]) if "weight_key" in given else None
    if config.moe_backend != "auto":
        return original(*arguments, **keywords)
    try:
        theirs = backend, experts = original(*arguments, **keywords)
    except (NotImplementedError, ValueError):
        if ours := _our_choice(config, keys):
            return ours
        raise
    # A class with no back end stands in for a layer that is only read, to be quantised again.
    is_placeholder = backend.name == "NONE" and experts is not None
    is_wanted = schemes.goes_first() or experts is None or backend.name == "EMULATION"
    if is_wanted and not is_placeholder:
        return _our_choice(config, keys) or theirs
    return theirs


def install(oracle: ModuleType) -> None:
    """`oracle` is the module that selects for FP8, or the one for MXFP8."""
    kind = oracle.__name__.rpartition(".")[2]
    selector = getattr(oracle, f"select_{kind}_moe_backend")
    names = set(inspect.signature(selector).parameters) - {"allow_vllm_cutlass"}
    if names != ({"config"} if kind == "mxfp8" else {"config", "weight_key", "activation_key"}):
        raise TypeError(f"{selector.__name__} takes {', '.join(sorted(names))}")
    HOST.wrap(selector, _select)
