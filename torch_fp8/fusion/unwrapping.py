"""Shortens each call of a compiled model on torch 2.11. It is imported when AOTAutograd is.

That release takes tensor subclasses apart with a general recursion, which for a whole model takes
longer than a step of decoding does on a GPU. Later ones generate code for it.
"""

from typing import Any

from torch import Tensor
from torch._functorch._aot_autograd import runtime_wrappers
from torch.nn import Parameter

from torch_fp8.nn.scaled_tensor import ScaledTensor

_general = runtime_wrappers.runtime_unwrap_tensor_subclasses


def unwrap(
    wrapped_args: list[Any], *, append_symints: bool, subclass_metas: Any = None
) -> list[Any]:
    """Gives what torch's function gives. It takes plain tensors and `ScaledTensor`s of static
    shape itself, and passes on the rest."""
    if subclass_metas is None:
        return _general(wrapped_args, append_symints=append_symints)
    flat: list[Any] = []
    for index, each in enumerate(wrapped_args):
        kind = type(each)
        if kind is Parameter or kind is Tensor:
            flat.append(each)
            continue
        if kind is ScaledTensor:
            meta, start = subclass_metas[index], len(flat)
            if None not in meta.outer_size and None not in meta.outer_stride:
                for name in meta.attrs:
                    if type(part := getattr(each, name)) is not Tensor:
                        del flat[start:]
                        break
                    flat.append(part)
                else:
                    continue
        metas = subclass_metas[index : index + 1]
        flat += _general([each], append_symints=append_symints, subclass_metas=metas)
    return flat


runtime_wrappers.runtime_unwrap_tensor_subclasses = unwrap
