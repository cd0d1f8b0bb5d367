"""What the operators do at the dispatcher's Autograd key.

`torch.library.register_autograd` does not serve: it drops forward-mode tangents without a word, and
`torch.func.grad` cannot run it.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

# Takes the results' gradients and the arguments, and gives the arguments' gradients by name.
Formula = Callable[..., dict[str, Any]]

_library = torch.library.Library("fp8", "FRAGMENT")


def _flatten(arguments: Iterable[Any]) -> list[Any]:
    return [leaf for each in arguments for leaf in (each if isinstance(each, list) else [each])]


def _unflatten(leaves: Iterable[Any], lengths: Sequence[int | None]) -> list[Any]:
    left = iter(leaves)
    return [next(left) if n is None else [next(left) for _ in range(n)] for n in lengths]


def _refuse_tangents(operator: str, arguments: Sequence[Any]) -> None:
    for leaf in _flatten(arguments):
        if isinstance(leaf, Tensor) and forward_ad.unpack_dual(leaf).tangent is not None:
            raise NotImplementedError(
                f"fp8::{operator} offers no forward-mode derivative. Use backward, torch.func.grad "
                "or torch.func.jacrev."
            )


def _requires_grad_test(overload: Any) -> Callable[..., bool]:
    """torch's own test passes over a list that holds None."""
    if any(isinstance(each.type, torch.ListType) for each in overload._schema.arguments):
        return lambda *arguments: torch._C._any_requires_grad(*_flatten(arguments))
    return torch._C._any_requires_grad


def _apply_within_transform(node: Any, call: Callable[[], Any], *rest: Any) -> Any:
    """The dispatcher has already entered one level of torch.func, so the node is for that alone."""

    def call_for_outer_levels() -> Any:
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
            return call()

    with enable_single_level_autograd_function():
        return super(torch.autograd.Function, node).apply(call_for_outer_levels, *rest)


def _node(operator: str, names: list[str], formula: Formula, saves_arguments: bool) -> Any:
    def forward(ctx: Any, call: Callable[[], Any], lengths: list[int | None], *leaves: Any) -> Any:
        ctx.lengths = lengths
        ctx.constants = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        ctx.save_for_backward(
            *(x if saves_arguments and isinstance(x, Tensor) else None for x in leaves)
        )
        ctx.set_materialize_grads(saves_arguments)
        result = call()
        return tuple(result) if isinstance(result, list) else result

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
        leaves = (constant if tensor is None else tensor for tensor, constant in pairs)
        # Autocast would narrow the formulas' fp32 products.
        with torch._C._DisableAutocast():
            found = formula(grads, *_unflatten(leaves, ctx.lengths))
        each = (
            found.get(name, None if n is None else [None] * n)
            for name, n in zip(names, ctx.lengths, strict=True)
        )
        return (None, None, *_flatten(each))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(f"Fp8{operator.title().replace('_', '')}", (torch.autograd.Function,), methods)


def register_formula(operator: str, formula: Formula, saves_arguments: bool = True) -> None:
    """Without `saves_arguments`, the formula gets None for tensors and for unused results."""
    overload = getattr(torch.ops.fp8, operator).default
    schema = overload._schema
    defaults = tuple(each.default_value for each in schema.arguments)
    returns_list = isinstance(schema.returns[0].type, torch.ListType)
    node = _node(operator, [each.name for each in schema.arguments], formula, saves_arguments)
    requires_grad = _requires_grad_test(overload)

    def kernel(keys: Any, *arguments: Any) -> Any:
        def call() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return overload.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

        if forward_ad._current_level >= 0:
            _refuse_tangents(operator, arguments)
        if not (torch.is_grad_enabled() and requires_grad(*arguments)):
            return call()
        whole = arguments + defaults[len(arguments) :]  # The dispatcher drops trailing defaults.
        lengths = [len(each) if isinstance(each, list) else None for each in whole]
        if torch._C._are_functorch_transforms_active():
            result = _apply_within_transform(node, call, lengths, *_flatten(whole))
        else:
            result = node.apply(call, lengths, *_flatten(whole))
        return list(result) if returns_list else result

    _library.impl(overload, kernel, "Autograd", with_keyset=True)


def register_out(operator: str) -> None:
    """Like torch's own `out` forms, these refuse gradients and mark `out` as changed."""
    overload = getattr(torch.ops.fp8, operator).out
    position = [each.name for each in overload._schema.arguments].index("out")
    requires_grad = _requires_grad_test(overload)

    def kernel(*arguments: Any) -> None:
        if forward_ad._current_level >= 0:
            _refuse_tangents(operator, arguments)
        if torch.is_grad_enabled() and requires_grad(*arguments):
            raise RuntimeError(
                f"fp8::{operator}: out offers no gradients, but an argument requires one."
            )
        # The binding marks `out` where this key is skipped, but it never sees a subclass's wrapper.
        with torch._C._AutoDispatchBelowADInplaceOrView():
            overload(*arguments)
        torch.autograd.graph.increment_version(arguments[position])

    _library.impl(overload, kernel, "Autograd")
