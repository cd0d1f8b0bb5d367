"""Tensors for a problem, and calls on them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from torch_fp8 import four_bit, ops, reference, window_operators, window_reference
from torch_fp8.devices import target_of
from torch_fp8.formats import DTYPES, FOUR_BIT_DTYPES, ceil_div
from torch_fp8.recipes import EPILOGUE_LAYOUTS, RECIPES, ScaleLayout
from torch_fp8.tuning import convolution
from torch_fp8.tuning.problem import Problem

# The mean sum of `Operands.exact` on gfx11. bf16 still shows one missing term of it.
_UNSIGNED_SUM = 32

# Each fills an fp32 tensor.
FILLS: dict[str, Callable[[Tensor, torch.Generator], Tensor]] = {
    "normal": lambda x, generator: x.normal_(generator=generator),
    "uniform": lambda x, generator: x.uniform_(generator=generator),
    "integers": lambda x, generator: x.random_(-1, 2, generator=generator),
    "ones": lambda x, _: x.fill_(1),
    "zeros": lambda x, _: x.zero_(),
}


def uneven_offsets(rows: int, groups: int) -> Tensor:
    """Each row draws an expert. The most popular of 64 gets about three times the mean."""
    generator = torch.Generator().manual_seed(0)
    popularity = torch.empty(groups, device="cpu").log_normal_(0, 0.5, generator=generator)
    chosen = torch.multinomial(popularity, rows, replacement=True, generator=generator)
    return chosen.bincount(minlength=groups).cumsum(0).int()


def _first_alone(scale: Tensor | None) -> Tensor | None:
    return None if scale is None else scale.flatten()[:1, None]


def _before_packing(problem: Problem) -> Problem:
    """An e4m3 a has the MX scales that a 4-bit one needs."""
    return problem._replace(a="e4m3fn" if problem.a == "e2m1" else problem.a, b="bf16")


@dataclass(frozen=True)
class Operands:
    problem: Problem
    a: Tensor
    b: Tensor
    scale_a: Tensor | None
    scale_b: Tensor | None
    offsets: Tensor | None
    out: Tensor  # `gated_gemm` and `conv` allocate their own, of this shape and type.
    epilogue: dict[str, Any] = field(default_factory=dict)  # More of the operator's arguments.
    global_scale_b: Tensor | None = None

    @classmethod
    def make(cls, problem: Problem, device: torch.device, fill: str = "normal") -> "Operands":
        """Groups are uneven. Scales are powers of two, and only narrow operands have them."""
        if DTYPES[problem.b] in FOUR_BIT_DTYPES:
            return cls.make(_before_packing(problem), device, fill)._packed(problem)
        generator = torch.Generator(device).manual_seed(0)
        batch = (problem.batch,) * (problem.batch > 1 or problem.listed)

        def operand(
            name: str, leading: tuple[int, ...], rows: int, layout: ScaleLayout, k: int = problem.k
        ) -> tuple[Tensor, Tensor | None]:
            data = torch.empty(*leading, rows, k, dtype=DTYPES[name], device=device)
            for matrix in data.view(-1, rows, k) if problem.groups else [data]:
                matrix.copy_(FILLS[fill](torch.empty(matrix.shape, device=device), generator))
            if data.itemsize > 1 or problem.out == "int32":
                return data, None
            sizes = layout.matrix_shape(rows, k)
            exponents = torch.randint(-1, 2, (*leading, *sizes), generator=generator, device=device)
            return data, exponents.float().exp2().to(layout.dtype)

        recipe = RECIPES[problem.scaling]
        rows = convolution.pixels(problem) if problem.taps else problem.m
        a, scale_a = operand(problem.a, batch, rows, recipe.input, problem.tap_columns)
        b, scale_b = operand(
            problem.b, (problem.groups,) if problem.groups else batch, problem.n, recipe.weight
        )
        if problem.taps:
            a, scale_a = convolution.by_pixel(a), _first_alone(scale_a)
            scale_b = scale_b if problem.scaling == "row" else _first_alone(scale_b)
        offsets = uneven_offsets(problem.m, problem.groups).to(device) if problem.groups else None
        out = torch.empty(
            *batch, problem.m, problem.out_columns, dtype=DTYPES[problem.out], device=device
        )
        b = b.mT.contiguous() if problem.row_major_b else b.mT
        return cls(problem, a, b, scale_a, None if scale_b is None else scale_b.mT, offsets, out)

    @classmethod
    def exact(cls, problem: Problem, device: torch.device) -> "Operands":
        """Every right kernel gives exactly what these expect. A gate takes relu in place of silu,
        which would round.

        gfx11's WMMA is a last place off whenever a term's sign opposes the accumulator's, so there
        the operands are 0 or 1. `b` is sparse, or the sums would outgrow a narrow output.
        """
        if DTYPES[problem.b] in FOUR_BIT_DTYPES:
            return cls.exact(_before_packing(problem), device)._packed(problem)
        operands = cls.make(problem, device, "integers")
        if target_of(device).name.startswith("gfx11"):
            generator = torch.Generator(device).manual_seed(1)
            for data, share in (
                (operands.a, 0.5),
                (operands.b, min(2 * _UNSIGNED_SUM / problem.k, 0.5)),
            ):
                for matrix in data if data.dim() > 2 else [data]:
                    wide = torch.empty(matrix.shape, device=device)
                    matrix.copy_(wide.bernoulli_(share, generator=generator))
        return replace(operands, epilogue={"activation": "relu"}) if problem.gated else operands

    def _packed(self, problem: Problem) -> "Operands":
        """Rounds b to 4 bits. With row scaling it has a global scale for each row and is NVFP4, or
        int4 with zero points. Otherwise it is MXFP4, or int4 with none. A 4-bit a is MXFP4."""
        values, by_row = self.b.mT, problem.scaling == "row"
        generator = torch.Generator(values.device).manual_seed(2)

        def drawn(low: int, high: int, columns: int) -> Tensor:
            shape = (*values.shape[:-1], columns)
            return torch.randint(low, high, shape, generator=generator, device=values.device)

        size = four_bit.GROUPS["int4" if problem.b == "int4" else "nvfp4" if by_row else "mxfp4"]
        scale = drawn(-1, 2, ceil_div(problem.k, size)).float().exp2()
        if problem.b == "e2m1":
            codes = four_bit.encode_e2m1(values)
            scale = scale.to(torch.float8_e4m3fn if by_row else torch.float8_e8m0fnu)
        else:
            zeros = drawn(4, 12, scale.shape[-1]) if by_row else drawn(8, 9, scale.shape[-1])
            each = zeros.to(values.dtype).repeat_interleave(size, -1)[..., : problem.k]
            codes = (values.round() + each).clamp(0, 15)
            scale = four_bit.with_zero_points(scale, zeros) if by_row else scale
        outer = drawn(-1, 2, 1).float().exp2().mT if by_row and not problem.listed else None
        b = four_bit.pack(codes, DTYPES[problem.b]).mT
        a = self.a
        if problem.a == "e2m1":
            a = four_bit.pack(four_bit.encode_e2m1(a.float()), DTYPES[problem.a])
        return replace(self, problem=problem, a=a, b=b, scale_b=scale.mT, global_scale_b=outer)

    def unpacked(self) -> "Operands":
        """The same product, with no operand in 4 bits."""
        b, scale = reference.unpacked(self.b, self.scale_b, self.global_scale_b, self.a.dtype)
        return replace(
            self, a=four_bit.bare_values(self.a), b=b, scale_b=scale, global_scale_b=None
        )

    @property
    def rotated_bytes(self) -> int:
        """Of what `with_own_weights` copies."""
        return self.b.nbytes

    def with_own_weights(self) -> "Operands":
        """The same values, with b elsewhere in memory."""
        b = torch.empty_strided(
            self.b.shape, self.b.stride(), dtype=self.b.dtype, device=self.b.device
        )
        return replace(self, b=b.copy_(self.b))

    def _call(self, module: Any, **keywords: Any) -> Any:
        keywords.update(
            self.epilogue,
            scale_a=self.scale_a,
            scale_b=self.scale_b,
            fast_accum=self.problem.fast_accum,
        )
        if self.problem.taps:
            conv = (window_reference if module is reference else window_operators).conv
            return convolution.call(conv, self.problem, self.a, self.b, **keywords)
        keywords["global_scale_b"] = self.global_scale_b
        if self.problem.gated:
            return module.gated_gemm(self.a, self.b, offsets=self.offsets, **keywords)
        if self.offsets is not None:
            return module.grouped_gemm(self.a, self.b, self.offsets, **keywords)
        return module.gemm(self.a, self.b, **keywords)

    def _call_gated(self, module: Any) -> list[Tensor]:
        """The result, followed by its scale if it has one."""
        scaling = None if self.problem.out_scaling == "none" else self.problem.out_scaling
        results = self._call(module, out_dtype=self.out.dtype, out_scaling=scaling)
        return [results] if isinstance(results, Tensor) else list(results)

    def run(self) -> Tensor:
        if self.problem.gated:
            return self._call_gated(ops)[0]
        if self.problem.taps:
            return self._call(ops, out_dtype=self.out.dtype)
        if not self.problem.listed:
            return self._call(ops, out=self.out)
        a, b, scale_a, scale_b, out = (
            None if x is None else x.unbind()
            for x in (self.a, self.b, self.scale_a, self.scale_b, self.out)
        )
        ops.gemm_list(a or [], b or [], scale_a, scale_b, out=out)
        return self.out

    def _poison_free_memory(self) -> None:
        """The allocator hands these blocks to the next call, which would otherwise find an earlier
        call's right results in them."""
        blocks = [torch.empty_like(self.out)]
        if layout := EPILOGUE_LAYOUTS.get(self.problem.out_scaling):
            blocks.append(
                self.out.new_empty(layout.scale_shape(self.out.shape), dtype=layout.dtype)
            )
        for block in blocks:
            block.fill_(torch.nan)

    def run_poisoned(self) -> Tensor:
        """Runs on an output of NaN, so that an element that is not written shows. A result that
        has scales comes back multiplied by them."""
        if self.problem.taps:
            self._poison_free_memory()
            return self.out.copy_(self.run())
        if not self.problem.gated:
            self.out.fill_(torch.nan if self.out.is_floating_point() else -(1 << 31))
            return self.run()
        self._poison_free_memory()
        data, *scale = self._call_gated(ops)
        self.out.copy_(data)
        return reference.dequantize(data, scale[0]) if scale else self.out

    def expected(self, dtype: torch.dtype | None = None) -> Tensor:
        """What `run_poisoned` should return, or else the same product in `dtype`."""
        if not self.problem.gated:
            return self._call(reference, out_dtype=dtype or self.out.dtype)
        data, *scale = self._call_gated(reference)
        return reference.dequantize(data, scale[0]) if scale else data

    def product(self) -> Tensor:
        """The reference's fp32 result, before any gate."""
        plain = replace(self, problem=self.problem._replace(gated=False), epilogue={})
        return plain.expected(torch.float32)

    def magnitudes(self) -> Tensor:
        """The sum of the products' magnitudes, which bounds the error of `product`."""
        wide = self.unpacked()
        return replace(wide, a=wide.a.float().abs(), b=wide.b.float().abs()).product()
