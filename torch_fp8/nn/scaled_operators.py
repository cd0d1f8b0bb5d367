"""What each of torch's operators does with a `ScaledTensor`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_fp8 import four_bit
from torch_fp8.formats import FOUR_BIT_DTYPES, FP8_DTYPES
from torch_fp8.input_gradient import input_gradient
from torch_fp8.nn import blocks, filters, functional, updates
from torch_fp8.nn.functional import Frozen
from torch_fp8.nn.scaled_tensor import WIDE_DTYPES, ScaledTensor, geometry_of
from torch_fp8.recipes import CODE_DTYPES, WEIGHT_LAYOUTS

# By the operator's name. A handler returns None for a call that it cannot keep quantised.
_HANDLERS: dict[str, Callable[..., Any]] = {}


def _handles(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        _HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


def _mapped(frozen: Frozen, change: Callable[[Tensor], Tensor]) -> Frozen:
    static = None if frozen.input_scale is None else change(frozen.input_scale)
    changed = frozen._replace(weight=functional.movable(frozen.weight)).mapped(change)
    if changed.weight.dtype != frozen.weight.dtype:
        changed = changed._replace(weight=changed.weight.view(frozen.weight.dtype))
    return changed._replace(input_scale=static)


def _product(x: Tensor, weight: Tensor, bias: Any = None, offsets: Any = None) -> Tensor | None:
    """x @ weight. Along N, as in torch's own backward passes, x is never quantised."""
    if not isinstance(weight, ScaledTensor) or isinstance(x, ScaledTensor):
        return None
    if x.dtype != weight.dtype or x.dtype not in WIDE_DTYPES:
        return None
    if not (found := weight.matrices()):
        return None
    frozen, is_along_k = found
    if is_along_k:
        return functional.product(x, frozen, bias, offsets)
    if x.shape[-1] != weight.shape[-2]:
        return None  # torch has the error for that.
    dtype = x.dtype if bias is None else torch.float32
    y = input_gradient(x, frozen.weight, frozen.scale, offsets, dtype, frozen.global_scale)
    return y if bias is None else (y + bias).to(x.dtype)


def _from_either_side(a: Tensor, b: Tensor) -> Tensor | None:
    if isinstance(b, ScaledTensor):
        return _product(a, b)
    y = _product(b.mT, a.mT)
    return None if y is None else y.mT.contiguous()


# Our products broadcast, so these leave the shapes that torch refuses to torch.
@_handles("aten::mm")
def _mm(a: Tensor, b: Tensor) -> Tensor | None:
    return _from_either_side(a, b) if a.dim() == b.dim() == 2 else None


@_handles("aten::bmm")
def _bmm(a: Tensor, b: Tensor) -> Tensor | None:
    fits = a.dim() == b.dim() == 3 and a.shape[0] == b.shape[0]
    return _from_either_side(a, b) if fits else None


@_handles("aten::addmm")
def _addmm(bias: Tensor, x: Tensor, weight: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor | None:
    is_bias = bias.shape == weight.shape[1:] and not isinstance(bias, ScaledTensor)
    is_plain = is_bias and beta == alpha == 1 and x.dim() == weight.dim() == 2
    return _product(x, weight, bias) if is_plain else None


@_handles("aten::_grouped_mm", "transformers::grouped_mm_fallback")
def _grouped_mm(
    x: Tensor, weight: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Tensor | None:
    if (x.dim(), weight.dim()) != (2, 3) or bias is not None or out_dtype not in (None, x.dtype):
        return None
    return None if offs is None else _product(x, weight, None, offs)


@_handles("aten::convolution")
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Tensor | None:
    if not isinstance(weight, ScaledTensor) or not (taps := weight.taps) or transposed:
        return None
    if x.dtype != weight.dtype or x.dtype not in WIDE_DTYPES or x.dim() != weight.dim():
        return None
    if isinstance(x, ScaledTensor) or isinstance(bias, ScaledTensor):
        return None
    stride_, padding_, dilation_ = (
        tuple(each * len(taps) if len(each) == 1 else each) for each in (stride, padding, dilation)
    )
    window = filters.Window(taps, stride_, padding_, dilation_, groups)
    return filters.product(x, weight.frozen, bias, window, weight.scaling)


def _copied(
    tensor: ScaledTensor, copy: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None
) -> ScaledTensor | None:
    found = (tensor.frozen, False) if (taps := tensor.taps) else tensor.matrices()
    if found is None or (dtype and not _is_wide(dtype)):
        return None
    frozen = _mapped(found[0], lambda part: copy(part).contiguous())
    copied = ScaledTensor.from_quantized(frozen, tensor.scaling, dtype or tensor.dtype, found[1])
    return copied.as_filters(taps) if taps else copied


def _is_wide(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


@_handles("aten::clone", "aten::_to_copy")
def _to_copy(
    tensor: ScaledTensor,
    dtype: Any = None,
    device: Any = None,
    non_blocking: bool = False,
    memory_format: Any = None,
    **_: Any,
) -> ScaledTensor | None:
    is_chosen = memory_format not in (None, torch.preserve_format)
    if is_chosen and tensor.taps and not tensor.is_contiguous(memory_format=memory_format):
        return None
    return _copied(tensor, lambda x: x.to(device, non_blocking=non_blocking, copy=True), dtype)


@_handles("aten::empty_like")
def _empty_like(
    tensor: ScaledTensor, dtype: Any = None, device: Any = None, **_: Any
) -> ScaledTensor | None:
    """It starts as a copy, so that a rank that is sent the values it has keeps its codes."""
    if dtype not in (None, tensor.dtype):
        return None
    if tensor.is_meta:
        return _copied(tensor, lambda part: torch.ones_like(part, device=device))
    return _to_copy(tensor, device=device)


@_handles("aten::_pin_memory")
def _pin_memory(tensor: ScaledTensor, device: Any = None) -> ScaledTensor | None:
    return _copied(tensor, lambda part: part.contiguous().pin_memory())


@_handles("aten::is_pinned")
def _is_pinned(tensor: ScaledTensor, device: Any = None) -> bool:
    return tensor.codes.is_pinned()


@_handles("aten::new_zeros")
def _new_zeros(
    tensor: ScaledTensor, size: Sequence[int], dtype: Any = None, device: Any = None, **_: Any
) -> ScaledTensor | None:
    """FSDP2 splits a weight, and copies its own part into zeros of that shape. Zeros of any other
    shape may be meant for activations, and are wide."""
    if tuple(size) != tensor.shard_shape or dtype not in (None, tensor.dtype):
        return None
    if device not in (None, tensor.device) or (tensor.transposed and tensor.dim() == 2):
        return None
    frozen, shards = tensor.frozen, len(tensor) // size[0]
    if tensor.dim() == 2 and size[0] % (blocks.layout_of(frozen).block_rows or len(tensor)):
        frozen = frozen._replace(scale=blocks.row_scales(frozen))
    zeros = _mapped(frozen.mapped(lambda part: part.chunk(shards)[0]), torch.clone)
    functional.movable(zeros.weight).zero_()
    if tensor.scaling == "int4":  # A code of 0 is worth 0 only if that is the zero point.
        zeros.scale.copy_(four_bit.split_zero_points(zeros.scale)[0].view(torch.int32))
    return ScaledTensor.from_quantized(zeros, tensor.scaling, tensor.dtype, tensor.transposed)


@_handles("aten::index.Tensor")
def _index(tensor: Tensor, indices: Sequence[Tensor | None]) -> ScaledTensor | None:
    """Picks whole matrices of a stack, as transformers does with experts."""
    if not isinstance(tensor, ScaledTensor) or tensor.dim() != 3 or len(indices) != 1:
        return None
    if (index := indices[0]) is None or index.dim() > 1 or not (found := tensor.matrices()):
        return None
    picked = blocks.picked(found[0], index)
    return ScaledTensor.from_quantized(picked, tensor.scaling, tensor.dtype, found[1])


@_handles("aten::cat")
def _cat(tensors: Sequence[Any], dim: int = 0) -> ScaledTensor | None:
    if not all(isinstance(each, ScaledTensor) for each in tensors):
        return None
    first, found = tensors[0], [each.matrices() for each in tensors]
    kinds = {
        part and (*each.kind, each.dtype, each.dim(), part[1], part[0].scale.shape[-1])
        for each, part in zip(tensors, found, strict=True)
    }
    if len(kinds) > 1 or None in kinds:
        return None
    transposed, dim = found[0][1], dim % first.dim() - first.dim()
    if transposed and dim != -3:
        dim = -3 - dim
    if dim == -1:
        return None
    frozen = blocks.joined([part for part, _ in found], WEIGHT_LAYOUTS[first.scaling], dim)
    return ScaledTensor.from_quantized(frozen, first.scaling, first.dtype, transposed)


@_handles("aten::stack")
def _stack(tensors: Sequence[Tensor], dim: int = 0) -> ScaledTensor | None:
    is_of_matrices = dim == 0 and all(each.dim() == 2 for each in tensors)
    return _cat([each.unsqueeze(0) for each in tensors]) if is_of_matrices else None


def _mark_written(target: ScaledTensor) -> None:
    """A graph saves the parts, and a write from within dispatch leaves their versions alone."""
    torch.autograd.graph.increment_version([x for x in target.frozen if isinstance(x, Tensor)])


@_handles("aten::copy_")
def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor | None:
    """Between weights of one kind, the codes themselves are copied."""
    if source.dtype in FP8_DTYPES:
        raise TypeError(
            f"a ScaledTensor cannot take {source.dtype} codes without their scale. It is already "
            "FP8, so it needs no cast to FP8."
        )
    if source.dtype in (torch.int8, *FOUR_BIT_DTYPES):
        raise TypeError(f"a ScaledTensor cannot take {source.dtype} codes without their scale.")
    if not isinstance(target, ScaledTensor) or not isinstance(source, ScaledTensor):
        return None
    if target.shape != source.shape or target.kind != source.kind:
        return None
    are_filters = target.taps and source.taps
    found = (source.frozen, False) if are_filters else source.matrices()
    if not (target.is_whole or are_filters) or found is None or found[1] != target.transposed:
        return None
    frozen = found[0]
    scale = frozen.scale if frozen.scale.shape == target.scale.shape else blocks.row_scales(frozen)
    if scale.shape != target.scale.shape:
        return None
    for old, new in zip(target.frozen, frozen._replace(scale=scale), strict=True):
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            functional.movable(old).copy_(functional.movable(new), non_blocking)
    _mark_written(target)
    return target


@_handles("c10d::scatter_")
def _scatter(outputs: Any, inputs: Any, *rest: Any, **options: Any) -> Any:
    """Tensor parallelism sends each rank its shard. The codes themselves go, because quantising
    their values again might choose other scales, which these coarse types would not survive."""
    output = outputs[0]
    if not isinstance(output, ScaledTensor) or output.scaling not in CODE_DTYPES:
        return None
    if not output.is_whole or not all(part.is_contiguous() for part in output.parts):
        return None
    shards: list[Any] = []
    for shard in tree_leaves(inputs):
        buffer: Any = _to_copy(output)
        if _copy(buffer, shard) is None:  # It was padded.
            dispatch(torch.ops.aten.copy_.default, (buffer, shard), {})
        shards.append(buffer)
    for index, part in enumerate(output.parts):
        sent = [each.parts[index].view(torch.uint8) for each in shards]
        received = [part.view(torch.uint8)]
        _, work = torch.ops.c10d.scatter_(received, [sent] if sent else [], *rest, **options)
        torch.distributed.Work.unbox(work).wait()
    return outputs, work


def _view(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A view shares its base's codes, so that an update through either is seen by both."""
    base, geometry = args[0], geometry_of(args[0])
    if func is torch.ops.aten.detach.default:
        places = base
    else:
        whole = torch.empty(math.prod(base.frozen.shape), dtype=torch.uint8, device="meta")
        places = func(whole.as_strided(*geometry), *args[1:], **kwargs)
    if func is torch.ops.aten.split.Tensor and base.is_whole:
        shapes = {tuple(place.shape) for place in places}
        is_even = len(shapes) == 1 and places[0].shape[1:] == base.shape[1:]
        base.shard_shape = shapes.pop() if is_even else None
    with torch.inference_mode(base.is_inference()):  # A view shares its base's version counter.
        views = tree_map_only(Tensor, lambda place: base.viewed(geometry_of(place)), places)
    return return_and_correct_aliasing(func, args, kwargs, views)


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    if func.namespace == "c10d":  # Its schemas do not say.
        return [each for each in tree_leaves(args) if isinstance(each, Tensor)]
    given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    return tree_leaves(
        [
            given[each.name]
            for each in func._schema.arguments
            if each.alias_info and each.alias_info.is_write and each.name in given
        ]
    )


def _update(func: Any, args: Any, kwargs: dict[str, Any], written: list[Any]) -> Any:
    """Runs the operator on dequantised values, and quantises what it wrote. They are fp32 where
    that is possible, because 16 bits would lose part of a small change."""
    targets = [each for each in written if isinstance(each, ScaledTensor)]
    is_collective = func.namespace == "c10d"
    in_fp32 = len(targets) == len(written) and not is_collective
    reported = {each.dtype for each in targets}
    scratch = {
        id(each): each.surroundings(torch.float32 if in_fp32 else each.dtype) for each in targets
    }

    def widened(tensor: Tensor) -> Tensor:
        if id(tensor) in scratch:
            return scratch[id(tensor)][2]
        dtype = torch.float32 if in_fp32 and tensor.dtype in reported else tensor.dtype
        return tensor.dequantize(dtype) if isinstance(tensor, ScaledTensor) else tensor.to(dtype)

    results = func(*tree_map_only(Tensor, widened, args), **tree_map_only(Tensor, widened, kwargs))
    if is_collective:
        torch.distributed.Work.unbox(tree_leaves(results)[-1]).wait()
    originals = {}
    for target in targets:
        frozen, values, view = scratch[id(target)]
        updates.write(frozen, values.float(), target.dtype)
        if not is_collective:  # It may only have read it, and would not mark a wide tensor.
            _mark_written(target)
        originals[id(view)] = target
    return tree_map_only(Tensor, lambda result: originals.get(id(result), result), results)


def dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = func.name()
    if (handler := _HANDLERS.get(name)) and (result := handler(*args, **kwargs)) is not None:
        return result
    if name == "aten::record_stream":
        for part in args[0].__tensor_flatten__()[0]:
            getattr(args[0], part).record_stream(args[1])
        return None
    if torch.Tag.inplace_view in func.tags and name != "aten::detach_":
        raise NotImplementedError(
            f"{name} would change the shape or the memory of a ScaledTensor in place. Use the form "
            "that returns a view, or dequantize() it first."
        )
    # Under inference mode, operators such as linear and reshape arrive whole.
    if torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd"):
        return func.decompose(*args, **kwargs)
    if func.is_view and isinstance(args[0], ScaledTensor) and name != "aten::view.dtype":
        return _view(func, args, kwargs)
    written = _written(func, args, kwargs)
    if any(isinstance(each, ScaledTensor) for each in written):
        return _update(func, args, kwargs, written)
    args, kwargs = tree_map_only(ScaledTensor, ScaledTensor.dequantize, (args, kwargs))
    return func(*args, **kwargs)
