"""Decides which of vLLM's attention layers are ours.

vLLM's selector is not told of a layer's ALiBi, its values' size or whose cache it shares. So the
layers' constructors are wrapped too, and note their arguments for it.
"""

import importlib
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention import selector

from torch_fp8.integrations.serving.host import Unsupported, require_parameters, wrapped
from torch_fp8.integrations.vllm import HOST, schemes
from torch_fp8.integrations.vllm.attention_name import NAME

# Other classes change the mask, or write to the cache themselves.
_LAYERS = ("Attention", "ChunkedLocalAttention")
# The arguments that we honour, or that vLLM's selector judges.
_OPTIONS = {
    "attention_chunk_size",
    "attn_backend",
    "attn_type",
    "cache_config",
    "head_size",
    "head_size_v",
    "kv_sharing_target_layer_name",
    "logits_soft_cap",
    "mm_prefix_clamp_sliding_window",
    "num_heads",
    "num_kv_heads",
    "per_layer_sliding_window",
    "prefix",
    "quant_config",
    "query_pre_quantized",
    "scale",
    "sinks",
    "use_mm_prefix",
}

# The arguments of the layer that is being made, with the layer itself as `self`.
_arguments: ContextVar[dict[str, Any]] = ContextVar("arguments")


def _is_ours(layer: Any) -> bool:
    return hasattr(layer, "attn_backend") and layer.attn_backend.get_name() == NAME


def _shared_layer(given: dict[str, Any]) -> Any:
    layers = get_current_vllm_config().compilation_config.static_forward_context
    return layers.get(given.get("kv_sharing_target_layer_name"))


def _require(given: dict[str, Any]) -> None:
    if not given or type(given["self"]).__name__ not in _LAYERS:
        raise Unsupported(f"layers other than {' and '.join(_LAYERS)}")
    for name, value in given.items():
        if name != "self" and name not in _OPTIONS and value is not None and value is not False:
            raise Unsupported(f"the option {name}")
    if given.get("head_size_v") not in (None, given["head_size"]):
        raise Unsupported("keys and values of different sizes")
    # Each back end has its own layout within a page.
    if (shared := _shared_layer(given)) is not None and not _is_ours(shared):
        raise Unsupported("a cache that another back end writes")


def _construct(original: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
    given = dict(zip(inspect.signature(original).parameters, arguments, strict=False)) | keywords
    token = _arguments.set(given)
    try:
        original(*arguments, **keywords)
    finally:
        _arguments.reset(token)
    # A back end that the user has named has not been through `_our_choice`.
    if _is_ours(layer := given["self"]):
        try:
            _require(given)
        except Unsupported as error:
            raise Unsupported(f"torch_fp8 does not take {error}") from None
    elif given.get("kv_sharing_target_layer_name") and _is_ours(_shared_layer(given)):
        raise Unsupported(f"{layer.layer_name} cannot read a cache that torch_fp8 writes")


def _vllm_has_one(select: Callable[[Any], Any], config: Any, given: dict[str, Any]) -> bool:
    # A chunked layer does not say that its heads have their own scales.
    scheme = getattr(given.get("quant_config"), "kv_cache_scheme", None)
    if scheme is not None and scheme.get("strategy") == "attn_head":
        config = config._replace(use_per_head_quant_scales=True)
    try:
        select(config)
    except ValueError:
        return False
    return True


def _our_choice(select: Callable[[Any], Any], config: Any) -> Any:
    with HOST.stepping_aside():
        given = _arguments.get({})
        if not (current_platform.is_cuda_alike() and str(config.kv_cache_dtype).startswith("fp8")):
            return None
        if not schemes.goes_first() and _vllm_has_one(select, config, given):
            return None
        ours = importlib.import_module(f"{__package__}.attention").TorchFp8AttentionBackend
        try:
            if reasons := ours.validate_configuration(
                device_capability=current_platform.get_device_capability(), **config._asdict()
            ):
                raise Unsupported(f"this configuration ({', '.join(reasons)})")
            _require(given)
            return ours
        except Unsupported as error:
            HOST.say_once(f"leaves attention to vLLM, because it does not take {error}")
    return None


def _select(
    original: Callable[..., Any], backend: Any, attn_selector_config: Any, *rest: Any, **more: Any
) -> Any:
    """`backend` is the one that the user or the model has named, if any."""

    def select(config: Any) -> Any:
        return original(backend, config, *rest, **more)

    ours = _our_choice(select, attn_selector_config) if backend is None else None
    return ours or select(attn_selector_config)


def install(layers: ModuleType) -> None:
    parameters = ("backend", "attn_selector_config", "num_heads", "_run_kv_cache_dtype")
    require_parameters(selector._cached_get_attn_backend, parameters)
    # A layer looks its back end up by name, so this must fail here if the name was not registered.
    layers.attention.AttentionBackendEnum[NAME]
    for layer in [getattr(layers, name) for name in _LAYERS]:
        layer.__init__ = wrapped(layer.__init__, _construct)
    HOST.wrap(selector._cached_get_attn_backend, _select)
