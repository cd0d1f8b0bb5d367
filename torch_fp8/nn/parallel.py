"""Column- and row-parallel linear layers, as styles for torch's `parallelize_module`."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel
from torch.nn import Module

from torch_fp8.formats import ceil_div
from torch_fp8.nn import functional
from torch_fp8.recipes import block_size


class _KeepingOwnParts(ParallelStyle):
    """torch's styles send rank 0's tensors to the others, and not every back end can send FP8."""

    def _apply(self, module: Module, device_mesh: Any) -> Module:
        if not getattr(module, "learns", True):
            self.src_data_rank = None
            for name, scale in module.named_buffers(recurse=False):
                setattr(module, name, DTensor.from_local(scale, device_mesh, [Replicate()]))
        return super()._apply(module, device_mesh)  # type: ignore[safe-super]


class ColumnParallel(_KeepingOwnParts, ColwiseParallel):
    """`ColwiseParallel`, in which each rank keeps its part of an FP8 weight that it already has."""


class RowParallel(_KeepingOwnParts, RowwiseParallel):
    """`RowwiseParallel`, in which each rank keeps its part of an FP8 weight that it already has."""


def _local_scale(scale: Tensor, dim: int, size: int, start: int, count: int) -> Tensor:
    """The part of a weight's scale that covers `count` of `size` elements along `dim`."""
    if scale.shape[dim] == 1:
        return scale
    block = block_size(size, scale.shape[dim])
    if start % block == 0:
        return scale.narrow(dim, start // block, ceil_div(count, block))
    return scale.repeat_interleave(block, 0).narrow(0, start, count)  # Each row gets its own.


def sharded_linear(layer: Any, input: Tensor) -> Tensor:
    """The forward pass of a layer whose weight is a DTensor.

    Each rank quantises its own part of the input. The scales stay whole on every rank.
    """
    weight: Any = layer.weight
    mesh, (placement, *others) = weight.device_mesh, weight.placements
    if others or not isinstance(input, DTensor):
        raise ValueError(
            "a layer with a DTensor weight takes a DTensor input on a 1-D mesh. Use "
            "parallelize_module with ColumnParallel or RowParallel."
        )
    by_k, by_n = placement.is_shard(1), placement.is_shard(0)
    x = input.redistribute(mesh, [Shard(input.ndim - 1) if by_k else Replicate()])
    rows = functional.as_rows(x.to_local(grad_placements=[Partial()] if by_n else None))
    local = weight.to_local()
    bias: Any = layer.bias
    local_bias = bias.to_local() if bias is not None and not by_k else None

    if layer.learns:
        y = functional.TrainedWeight.apply(rows, local, local_bias, layer.scaling)
    else:
        scale, static = (s.to_local() if isinstance(s, DTensor) else s for s in layer.frozen[1::2])
        dim, size = int(by_k), weight.shape[int(by_k)]
        each = ceil_div(size, mesh.size()) if by_k or by_n else size
        block = block_size(size, scale.shape[dim])
        if by_k and scale.shape[1] > 1 and each % block:
            raise ValueError(
                f"{mesh.size()} ranks would each take {each} of the {size} input features, which "
                f"cuts a scale's block of {block}. Use row scaling, or another number of ranks."
            )
        start = mesh.get_local_rank() * each % size
        scale = _local_scale(scale, dim, size, start, local.shape[dim])
        y = functional.linear(
            rows, functional.Frozen(local, scale, layer.input_scaling, static), local_bias
        )

    shape = torch.Size((*input.shape[:-1], layer.out_features))
    place = Partial() if by_k else Shard(len(shape) - 1) if by_n else Replicate()
    stride = torch.empty(shape, device="meta").stride()
    out = DTensor.from_local(
        y.view(*shape[:-1], len(local)), mesh, [place], shape=shape, stride=stride
    )
    return out + bias.to(out.dtype) if by_k and bias is not None else out
