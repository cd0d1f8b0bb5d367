"""Routes PyTorch's own scaled matmul to our kernels."""

import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_fp8 import _C, backend, override_tracing, scaled_mm
from torch_fp8.formats import FP8_DTYPES

_OPERATORS: dict[str, Callable[..., Tensor]] = {
    "_scaled_mm": scaled_mm.scaled_mm,
    "_scaled_mm.out": scaled_mm.scaled_mm,
    "_scaled_mm_v2": scaled_mm.scaled_mm_v2,
    "_scaled_mm_v2.out": scaled_mm.scaled_mm_v2,
    "_scaled_grouped_mm": scaled_mm.scaled_grouped_mm,
    "_scaled_grouped_mm_v2": scaled_mm.scaled_grouped_mm_v2,
}

_lock = threading.Lock()
_active: set["override_scaled_mm"] = set()
_libraries: list[torch.library.Library] = []


def _first(scale: Any) -> Tensor:
    return scale if isinstance(scale, Tensor) else scale[0]


def _takes(name: str, a: Tensor, b: Tensor, scale: Any) -> bool:
    """Data that is not FP8, such as FP4, and grouped MX scales stay with PyTorch's own kernel."""
    grouped_mx = "grouped" in name and _first(scale).dtype == torch.float8_e8m0fnu
    return a.dtype in FP8_DTYPES and b.dtype in FP8_DTYPES and not grouped_mx


def _kernel(name: str, key: str) -> Callable[..., Tensor]:
    has_own = torch._C._dispatch_has_computed_kernel_for_dispatch_key(f"aten::{name}", key)
    original = torch.library.get_kernel(f"aten::{name}", key) if has_own else None
    ours = _OPERATORS[name]

    def kernel(keys: Any, a: Tensor, b: Tensor, scale: Any, *rest: Any, **keywords: Any) -> Tensor:
        if _takes(name, a, b, scale):
            with torch._C._AutoDispatchBelowADInplaceOrView():
                return ours(a, b, scale, *rest, **keywords)
        if original is None:
            raise NotImplementedError(
                f"{name} has no kernel here for {a.dtype} with {_first(scale).dtype} scales."
            )
        return original.call_boxed(keys, a, b, scale, *rest, **keywords)

    return kernel


def _install() -> None:
    _C.set_vendor_use("never")  # That route would come back here.
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in _OPERATORS:
            for key in ("CPU", "CUDA"):
                library.impl(name, _kernel(name, key), key, with_keyset=True, allow_override=True)
            if not name.endswith(".out"):
                overload = getattr(torch.ops.aten, name).default
                override_tracing.install(library, overload, partial(_takes, name))


class override_scaled_mm:
    """From this call on, `torch._scaled_mm`, `torch._scaled_grouped_mm`, `F.scaled_mm` and
    `F.scaled_grouped_mm` run on our kernels, in every thread.

    As a context manager, it ends with the block. Otherwise `restore()` ends it.
    """

    def __init__(self) -> None:
        with _lock:
            if not _active:
                _install()
            _active.add(self)

    def restore(self) -> None:
        with _lock:
            _active.discard(self)
            if not _active and _libraries:
                _libraries.pop()._destroy()
                override_tracing.restore()
                _C.set_vendor_use(backend.vendor_use())

    def __enter__(self) -> "override_scaled_mm":
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()


def end_overrides() -> None:
    """For tools that measure PyTorch's own kernels, whatever the environment asks for."""
    for override in list(_active):
        override.restore()
