"""Lets torch.compile take whatever the override takes.

PyTorch checks shapes and strides twice while it compiles: in each operator's meta function, and in
Inductor's lowering. With both replaced, compiled code calls the operator as eager code does.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from torch_fp8.fakes import require_one_device

# Whether a call with these operands and this scale of a runs on our kernels.
Takes = Callable[[Tensor, Tensor, Any], bool]

_lowerings: dict[Any, Any] = {}  # Inductor's own, while they are replaced.


def _result(named: dict[str, Any]) -> Tensor:
    a, b, *_ = named.values()
    if "offs" not in named:
        return a.new_empty(a.shape[0], b.shape[1], dtype=named["out_dtype"] or a.dtype)
    # Groups that divide M or N give one matrix, and the others give one each.
    groups = () if a.dim() != b.dim() else (a if a.dim() == 3 else named["offs"]).shape[:1]
    return a.new_empty(
        *groups, a.shape[-2], b.shape[-1], dtype=named["out_dtype"] or torch.bfloat16
    )


def _call_at_run_time(overload: Any) -> None:
    from torch._inductor import lowering  # It is slow to import, so this waits for a trace.

    if overload in lowering.lowerings and overload not in _lowerings:
        _lowerings[overload] = lowering.lowerings[overload]
        lowering.lowerings[overload] = lowering.fallback_handler(overload, False)


def install(library: torch.library.Library, overload: Any, takes: Takes) -> None:
    """Lasts until `library` is destroyed and `restore` is called."""
    parameters = overload._schema.arguments
    own_meta = torch._decomp.meta_table.get(overload)

    def fake(*arguments: Any, **keywords: Any) -> Tensor:
        if not takes(*arguments[:3]):
            if own_meta is None:
                raise NotImplementedError(f"{overload} cannot be traced for {arguments[0].dtype}.")
            return own_meta(*arguments, **keywords)
        named = {each.name: each.default_value for each in parameters}
        named |= dict(zip(named, arguments, strict=False)) | keywords
        require_one_device(overload.name(), named)
        _call_at_run_time(overload)
        return _result(named)

    library._register_fake(overload.name().removeprefix("aten::"), fake, allow_override=True)
    FakeTensorMode.cache_clear()


def restore() -> None:
    FakeTensorMode.cache_clear()
    if _lowerings:
        from torch._inductor import lowering

        lowering.lowerings.update(_lowerings)
        _lowerings.clear()
