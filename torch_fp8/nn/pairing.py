"""Places a gated MLP's gate and up weights next to each other in memory, so that `gated_gemm` can
read them as one matrix with no copy.

Each half has a storage of its own over its part of the block. To savers and offloaders, tensors
that share a storage look like duplicates.
"""

import contextlib
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from torch_fp8.nn.scaled_tensor import ScaledTensor
from torch_fp8.recipes import CODE_DTYPES

_ALIGNMENT = 16  # The second half must start where kernels and Inductor expect a tensor to.

# By device and address. The halves keep their block alive.
_blocks: weakref.WeakValueDictionary[tuple[torch.device, int], torch.UntypedStorage]
_blocks = weakref.WeakValueDictionary()


def _are_alike(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)


def _over(storage: torch.UntypedStorage, like: Tensor) -> Tensor:
    return like.new_empty(0).set_(storage)


def joined(first: Tensor, second: Tensor) -> Tensor | None:
    """`cat([first, second])` in their own memory, or None if they are not a pair's halves."""
    address, size = first.data_ptr(), first.nbytes
    block = _blocks.get((first.device, address))
    if block is None or block.nbytes() != 2 * size or second.data_ptr() != address + size:
        return None
    if not (_are_alike(first, second) and first.is_contiguous() and second.is_contiguous()):
        return None
    return _over(block, first).view(-1, *first.shape[1:])


def _side_by_side(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    size = first.nbytes
    if size % _ALIGNMENT or not _are_alike(first, second) or joined(first, second) is not None:
        return first, second
    block = torch.UntypedStorage(2 * size, device=first.device)
    _blocks[first.device, block.data_ptr()] = block
    with torch.inference_mode(first.is_inference()):
        low, high = (
            _over(half, first).resize_(first.shape) for half in (block[:size], block[size:])
        )
        return low.copy_(first), high.copy_(second)


def _gates_and_ups(module: Module) -> Iterator[tuple[Tensor, Tensor]]:
    """By their names, or else as the two equal layers of three, whose third takes their output."""
    weights = {
        name: weight
        for name, child in module.named_children()
        if (weight := child._parameters.get("weight")) is not None
        if not is_lazy(weight) and weight.dim() == 2
    }
    named = [(name, name.replace("gate", "up")) for name in weights if "gate" in name]
    if pairs := [(weights[gate], weights[up]) for gate, up in named if up in weights]:
        yield from pairs
    elif len(weights) == 3:
        for down in weights.values():
            others = [each for each in weights.values() if each.shape != down.shape]
            if len(others) == 2 and all(len(each) == down.shape[1] for each in others):
                yield others[0], others[1]


def pair_weights(model: Module) -> None:
    """No value changes. A pair that finds no room stays apart, which only costs speed."""
    for gate, up in (pair for module in model.modules() for pair in _gates_and_ups(module)):
        if not (isinstance(gate, ScaledTensor) and isinstance(up, ScaledTensor)) or gate is up:
            continue
        if (
            gate.layer_dtype
            and up.layer_dtype
            and not gate.is_meta
            and gate.scaling not in CODE_DTYPES
        ):
            with contextlib.suppress(torch.OutOfMemoryError):
                gate.codes, up.codes = _side_by_side(gate.codes, up.codes)
                gate.scale, up.scale = _side_by_side(gate.scale, up.scale)
