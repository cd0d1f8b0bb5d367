"""A quantised weight that looks like the weight that it stands for."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled
from torch._C import _any_requires_grad
from torch._C._dynamo import eval_frame
from torch.compiler import is_compiling
from torch.nn import Parameter

from torch_fp8 import backend, four_bit
from torch_fp8.devices import native_dtype, target_of
from torch_fp8.formats import FP8_DTYPES, HALF_DTYPES
from torch_fp8.nn import blocks, eager, filters, functional
from torch_fp8.nn.functional import Frozen
from torch_fp8.recipes import CODE_DTYPES, MX, WEIGHT_LAYOUTS, input_scaling_of

WIDE_DTYPES = (*HALF_DTYPES, torch.float32)

# A view's sizes, strides and storage offset.
Geometry = tuple[Sequence[int], Sequence[int], int]

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_NO_ADDRESS = 1 << 62


def check_scaling(scaling: str) -> None:
    if not isinstance(scaling, str) or scaling not in WEIGHT_LAYOUTS:
        raise ValueError(
            f"scaling is {scaling!r}, but it must be one of {', '.join(WEIGHT_LAYOUTS)}."
        )


def check_flags(**flags: object) -> None:
    """The text "false" would count as true."""
    for name, value in flags.items():
        if value not in (None, False, True):
            raise ValueError(f"{name} is {value!r}, but it must be True or False, with no quotes.")


def geometry_of(tensor: Tensor) -> Geometry:
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()  # type: ignore[return-value]


def _gains_from_fp8_inputs(matrices: Tensor, scaling: str) -> bool:
    """Whether the device has kernels that multiply this 4-bit weight as it is stored. Any other
    widens both operands, so quantising the input would only cost time and accuracy."""
    if scaling != "mxfp4" or matrices.shape[-1] % four_bit.GROUPS[scaling]:
        return False
    if backend.NAME == "reference" or matrices.is_meta:
        return False
    return any("mxfp4_b" in kernel.required for kernel in target_of(matrices.device).kernels)


class ScaledTensor(Tensor):
    """FP8, int8 or 4-bit codes and scales, which report the type and shape of the wide weight.

    Products with it run on our kernels. Views, copies and shards stay quantised, in-place
    updates quantise again, and any other operation sees the dequantised values. A 4-bit group keeps
    its scale through a slight update, so its largest values may clip. A large one moves NVFP4's
    global scale by a power of two, and rounds other groups again only if e4m3 cannot hold their
    scales.

    Attributes:
        codes: [N, K] or [groups, N, K], with K / 2 for 4 bits. A view holds all of its base's.
        scale: covers `codes`.
        global_scale: NVFP4's second scale, with a copy for each row.
        scaling: as for `from_float`.
        input_scaling: how `quantize` scales the other operand. None keeps that in 16 bits.
        input_scale: a static scale, which replaces `input_scaling`.
        transposed: whether the weight is [..., K, N].
    """

    codes: Tensor
    scale: Tensor
    scaling: str
    input_scaling: str | None
    input_scale: Tensor | None
    global_scale: Tensor | None
    transposed: bool
    is_whole: bool  # False for a view.
    # Torch's own attributes are slow to read, for a layer's call and for a compiled model's guards.
    layer_dtype: torch.dtype | None  # Its type if it is a whole [N, K].
    dtype_and_offset: tuple[torch.dtype, int]
    shard_shape: Sequence[int] | None = None  # Of the last equal parts that it was split into.

    def __new__(cls, tensor: Tensor, requires_grad: bool = False, **_: Any) -> Any:
        """accelerate makes a parameter again as `type(old)(value)` when it moves one. A value that
        it has read back from the disk is dequantised, and stays so."""
        return Parameter(tensor, requires_grad)

    def __init__(self, tensor: Tensor, requires_grad: bool = False, **_: Any) -> None:
        pass

    @classmethod
    def from_quantized(
        cls,
        frozen: Frozen,
        scaling: str,
        dtype: torch.dtype,
        transposed: bool = False,
        geometry: Geometry | None = None,
    ) -> "ScaledTensor":
        """Shares the memory of `frozen`. With `geometry`, it is that view of the weight."""
        *stack, n, k = frozen.shape
        rows, columns = (k, n) if transposed else (n, k)
        whole = ((*stack, rows, columns), (*[n * k] * len(stack), columns, 1), 0)
        size, stride, offset = geometry or whole
        self = Tensor._make_wrapper_subclass(
            cls, size, stride, offset, dtype=dtype, device=frozen.weight.device
        )
        self.codes, self.scale, self.input_scaling, self.input_scale, self.global_scale = frozen
        self.scaling, self.transposed = scaling, transposed
        self.is_whole = (tuple(size), tuple(stride), offset) == whole
        self.layer_dtype = dtype if self.is_whole and not transposed and not stack else None
        self.dtype_and_offset = dtype, offset
        return self

    @classmethod
    def from_float(
        cls,
        weight: Tensor,
        scaling: str = "row",
        weight_only: bool = False,
        transposed: bool = False,
    ) -> "ScaledTensor":
        """Quantises a weight of [out, in] or [groups, out, in].

        Args:
            scaling: tensor, row, mx, or block (1x128 for inputs and 128x128 for the weight) give
                the device's native FP8 type. The others are int8, mxfp4, nvfp4 and int4.
            weight_only: multiply by inputs in 16 bits instead of quantising them. 4-bit weights
                always do, apart from MXFP4 on a device that has an instruction for it.
            transposed: the weight is [..., in, out].
        """
        check_scaling(scaling)
        check_flags(weight_only=weight_only, transposed=transposed)
        if weight.dtype not in WIDE_DTYPES:
            raise TypeError(
                f"the weight is {weight.dtype}, but it must be float32, bfloat16 or float16."
            )
        if weight.dim() not in (2, 3):
            raise ValueError(
                f"the weight is {list(weight.shape)}, but it must be [out, in] or "
                "[groups, out, in]."
            )
        matrices = weight.detach().mT if transposed else weight.detach()
        if scaling in four_bit.GROUPS:
            codes, scale, *others = four_bit.quantize(matrices, scaling)
            outer = others[0].expand(*codes.shape[:-1], 1).contiguous() if others else None
            quantizes = not weight_only and _gains_from_fp8_inputs(matrices, scaling)
            frozen = Frozen(codes, scale, MX.name if quantizes else None, None, outer)
        else:
            dtype = CODE_DTYPES.get(scaling) or native_dtype(weight.device)
            codes, scale = functional.quantize_weight(matrices, dtype, WEIGHT_LAYOUTS[scaling])
            frozen = Frozen(codes, scale, input_scaling_of(scaling, weight_only), None)
        return cls.from_quantized(frozen, scaling, weight.dtype, transposed)

    @property
    def frozen(self) -> Frozen:
        return Frozen(
            self.codes, self.scale, self.input_scaling, self.input_scale, self.global_scale
        )

    @property
    def parts(self) -> list[Tensor]:
        """The memory that holds its values."""
        parts = (self.codes, self.scale, self.global_scale)
        return [functional.movable(each) for each in parts if each is not None]

    @property
    def weight_only(self) -> bool:
        return self.input_scaling is None

    @property
    def kind(self) -> tuple[Any, ...]:
        """What two weights must have in common for one to take the other's codes."""
        return self.scaling, self.input_scaling, self.input_scale is None, self.codes.dtype

    @property
    def stored_bytes(self) -> int:
        """What it takes in memory. `nbytes` is what the wide weight would take."""
        return sum(part.nbytes for part in self.parts)

    def matrices(self) -> tuple[Frozen, bool] | None:
        """Its own part of the codes and scales, and whether it is their transpose. None for a view
        that is not a matrix or a stack of them."""
        if self.is_whole:
            return self.frozen, self.transposed
        return blocks.seen_by(self, self.frozen, self.transposed)

    @property
    def taps(self) -> tuple[int, ...] | None:
        """The kernel size, if it is a whole FP8 weight that is viewed as by `as_filters`."""
        if not 3 <= self.dim() <= 5 or self.codes.dtype not in FP8_DTYPES or self.transposed:
            return None
        size, stride, _ = geometry_of(self)
        if self.codes.shape != (size[0], math.prod(size[1:])):
            return None
        step = 1
        for dim in (1, *range(len(size) - 1, 1, -1), 0):
            if size[dim] != 1 and stride[dim] != step:
                return None
            step *= size[dim]
        return tuple(size[2:])

    def as_filters(self, taps: Sequence[int]) -> "ScaledTensor":
        """A convolution's weight of [out, in, *taps], from a whole one with a row for each filter.
        Unlike other such views, it stays quantised when it is copied or saved."""
        rows = torch.empty(self.frozen.shape, dtype=torch.uint8, device="meta")
        return self.viewed(geometry_of(filters.as_filters(rows, taps)))

    def viewed(self, geometry: Geometry) -> "ScaledTensor":
        return self.from_quantized(self.frozen, self.scaling, self.dtype, self.transposed, geometry)

    def surroundings(self, dtype: torch.dtype) -> tuple[Frozen, Tensor, Tensor]:
        """The whole matrices that it lies in, their values, and itself as a view of those."""
        frozen, (size, stride, offset) = self.frozen, geometry_of(self)
        if self.codes.dim() == 3 and self.numel():
            each = math.prod(frozen.shape[1:])
            end = offset + sum((count - 1) * step for count, step in zip(size, stride, strict=True))
            touched = slice(offset // each, end // each + 1)
            frozen = frozen.mapped(lambda part: part[touched])
            offset %= each
        values = frozen.values(dtype)
        base = values.mT.contiguous() if self.transposed else values
        return frozen, base.mT if self.transposed else base, base.as_strided(size, stride, offset)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values as a plain tensor, by default of the type that this reports."""
        dtype = dtype or self.dtype
        computed = dtype if dtype in WIDE_DTYPES else torch.float32
        if (found := self.matrices()) is None:
            return self.surroundings(computed)[2].to(dtype, copy=True)
        frozen, transposed = found
        values = frozen.values(computed).to(dtype)
        values = values.mT if transposed else values
        return values.contiguous() if self.is_contiguous() else values

    def _linear(self, input: Tensor, bias: Tensor | None) -> Tensor | None:
        """A layer's call that `eager` does not take, without the operators that torch would split
        it into."""
        if input.dtype is not self.layer_dtype and not (
            input.dtype in WIDE_DTYPES and functional.is_autocast(input)
        ):
            return None
        if (
            functional.is_transformed()
            or input.is_nested
            or input.shape[-1:] != self.frozen.shape[1:]
        ):
            return None
        if bias is not None and bias.shape != self.codes.shape[:1]:
            return None
        y = functional.linear(functional.as_rows(input), self.frozen, bias)
        return y if input.dim() == 2 else y.view(*input.shape[:-1], len(self.codes))

    def _set_data(self, value: Tensor) -> None:
        """torch's setter would change the reported type and device, and leave the codes."""
        if not isinstance(value, ScaledTensor):
            if value.shape != self.shape or (self.matrices() is None and not self.taps):
                raise ValueError(
                    f"a quantised weight of {list(self.shape)} cannot take data of "
                    f"{list(value.shape)}. Call torch_fp8.dequantize_model first."
                )
            dtype = value.dtype if value.dtype in WIDE_DTYPES else self.dtype
            # As with any tensor, a caller that holds the earlier data keeps its values.
            target = torch.empty_like(self.detach(), device=value.device)
            value = target.to(dtype).copy_(value.detach())
        _SET_DATA(self, value)
        vars(self).update({name: vars(value)[name] for name in _FIELDS})

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # A compiler gets the same operators from `__torch_dispatch__`.
        is_eager = not is_compiling()
        if is_eager and func is F.linear and not kwargs and type(args[1]) is cls:
            x, weight, bias = args[0], args[1], args[2] if len(args) == 3 else None
            dtype = weight.layer_dtype
            # Reading `weight.requires_grad` would come back here.
            learns = is_grad_enabled() and _any_requires_grad(weight)
            if dtype is not None and type(x) is Tensor and not learns:
                y = None
                if x.dtype is dtype:
                    y = eager.linear(
                        x,
                        weight.codes,
                        weight.scale,
                        weight.input_scaling,
                        weight.input_scale,
                        bias,
                        weight.global_scale,
                    )
                if y is not None or (y := weight._linear(x, bias)) is not None:
                    return y
        with torch._C.DisableTorchFunctionSubclass():
            if is_eager and func == _SET_DATA and type(args[0]) is cls:
                return args[0]._set_data(args[1])
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        from torch_fp8.nn.scaled_operators import dispatch

        with torch._C.DisableTorchFunctionSubclass():
            return dispatch(func, args, kwargs or {})

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        names = ["codes", "scale"]
        if self.input_scale is not None:
            names.append("input_scale")
        if self.global_scale is not None:
            names.append("global_scale")
        return names, (self.scaling, self.input_scaling, self.transposed, *self.dtype_and_offset)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: tuple[Any, ...], size: Any, stride: Any
    ) -> "ScaledTensor":
        scaling, input_scaling, transposed, dtype, offset = context
        static, outer = inner.get("input_scale"), inner.get("global_scale")
        frozen = Frozen(inner["codes"], inner["scale"], input_scaling, static, outer)
        return ScaledTensor.from_quantized(
            frozen, scaling, dtype, transposed, (size, stride, offset)
        )

    def _stable_hash_for_caching(self) -> str:
        """For torch.compile's cache, whose default takes a square weight for its transpose."""
        names, context = self.__tensor_flatten__()
        parts = (self, *(getattr(self, name) for name in names))
        return repr(
            [context, *((x.dtype, x.device, x.requires_grad, geometry_of(x)) for x in parts)]
        )

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        description = (self.scaling, self.dtype, self.transposed, geometry_of(self))
        flags = (isinstance(self, Parameter), self.requires_grad)
        frozen = self.frozen._replace(weight=functional.movable(self.codes))
        return _rebuild, (tuple(frozen), description, *flags)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        frozen, *others = self.__reduce_ex__(None)[1]
        return _rebuild(copy.deepcopy(frozen, memo), *others)

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"ScaledTensor({list(self.shape)}, dtype={self.dtype}, device='{self.device}', "
            f"codes={self.codes.dtype}, scaling={self.scaling!r}, weight_only={self.weight_only})"
        )

    def numpy(self, *, force: bool = False) -> Any:
        return self.dequantize().numpy(force=force)

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def data_ptr(self) -> int:
        """Tells weights apart, as accelerate needs. It is not a valid address, so a kernel that
        takes it for wide values faults instead of reading codes."""
        address = self.codes.data_ptr()
        return address and _NO_ADDRESS + address + int(self.storage_offset())

    def share_memory_(self) -> "ScaledTensor":
        for name in self.__tensor_flatten__()[0]:
            getattr(self, name).share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.codes.is_shared()

    def storage(self) -> Any:
        raise TypeError(
            "a ScaledTensor has no single storage. For safetensors, pass the state dict through "
            "torch_fp8.flatten. In accelerate, pass safe_serialization=False."
        )

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """FSDP2 gathers bytes, because not every back end can send FP8. On one rank it passes on
        only the first tensor, so there the scales go as metadata."""
        parts = tuple(part.view(torch.uint8) for part in self.parts)
        return (parts[:1], parts[1:]) if mesh.size() == 1 else (parts, ())

    def fsdp_post_all_gather(
        self,
        gathered: Sequence[Tensor],
        own: Sequence[Tensor],
        dtype: torch.dtype,
        *,
        out: Any = None,
    ) -> tuple["ScaledTensor", tuple[Tensor, ...]] | None:
        codes, scale, *others = (*gathered, *own)
        codes, scale = codes.view(self.codes.dtype), scale.view(self.scale.dtype)
        outer = others[0].view(torch.float32) if others else None
        if out is not None:  # What was gathered is already its memory.
            whole = getattr(out, "_local_tensor", out)
            whole.scale, whole.global_scale = scale, outer
            return None
        static = None if self.input_scale is None else self.input_scale.to(codes.device)
        frozen = Frozen(codes, scale, self.input_scaling, static, outer)
        return self.from_quantized(frozen, self.scaling, dtype, self.transposed), ()


_FIELDS = (
    *("codes", "scale", "scaling", "input_scaling", "input_scale", "global_scale"),
    *("transposed", "is_whole", "layer_dtype", "dtype_and_offset"),
)


def _rebuild(frozen: Any, description: Any, is_parameter: bool, requires_grad: bool) -> Tensor:
    codes, *others = frozen
    if dtype := CODE_DTYPES.get(description[0]):
        codes = codes.view(dtype)
    tensor = ScaledTensor.from_quantized(Frozen(codes, *others), *description)
    return (
        Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)
    )


torch.serialization.add_safe_globals([_rebuild])
# A graph inlines this method. After a graph break, Dynamo would also compile it as a frame of its
# own, in which reading an attribute of the tensor calls it again without end.
eval_frame.set_code_exec_strategy(
    ScaledTensor.__torch_function__.__code__,
    eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP),
)
