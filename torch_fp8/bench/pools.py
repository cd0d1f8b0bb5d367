"""Problems of `max_pool` and `avg_pool`, their tensors, and PyTorch's ways to move as much."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_fp8 import window_operators, window_reference
from torch_fp8.formats import DTYPES, FLOAT_DTYPES, FP8_DTYPES
from torch_fp8.tuning.operands import FILLS
from torch_fp8.tuning.problem import check_count
from torch_fp8.tuning.shape_lists.sizes import TIMES

POOLS = ("max", "avg")


class PoolProblem(NamedTuple):
    pool: str
    shape: tuple[int, ...]  # The images, the channels, and 1 to 3 extents.
    a: str
    out: str
    kernel_size: int
    stride: int
    padding: int

    def __str__(self) -> str:
        return (
            f"{'x'.join(map(str, self.shape))} {self.a}->{self.out} {self.pool}_pool "
            f"kernel_size={self.kernel_size} stride={self.stride} padding={self.padding}"
        )

    @property
    def axes(self) -> int:
        return len(self.shape) - 2

    @property
    def outputs(self) -> int:
        rooms = (extent + 2 * self.padding - self.kernel_size for extent in self.shape[2:])
        return math.prod(self.shape[:2]) * math.prod(room // self.stride + 1 for room in rooms)

    @property
    def operations(self) -> int:
        return self.outputs * self.kernel_size**self.axes

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) + self.outputs * DTYPES[self.out].itemsize

    def fields(self) -> dict[str, Any]:
        return self._asdict()

    def check(self) -> "PoolProblem":
        if self.pool not in POOLS or not 1 <= self.axes <= 3:
            raise ValueError(f"{self.pool!r} over {self.axes} axes is not a pool")
        for size in self.shape:
            check_count("a size", size)
        for name in ("kernel_size", "stride"):
            check_count(name, getattr(self, name))
        check_count("padding", self.padding, 0, self.kernel_size // 2)
        if min(self.shape[2:]) + 2 * self.padding < self.kernel_size:
            raise ValueError(f"{self} does not hold its window")
        if DTYPES.get(self.a) not in FP8_DTYPES:
            raise ValueError(f"a pool takes FP8, not {self.a}")
        if DTYPES.get(self.out) not in ([DTYPES[self.a]] if self.pool == "max" else FLOAT_DTYPES):
            raise ValueError(f"{self.pool}_pool of {self.a} cannot give {self.out}")
        return self._replace(shape=tuple(self.shape))  # A file has a list.


def shape_in(text: str) -> tuple[int, ...]:
    sizes = re.split(TIMES, text.strip())
    if not 3 <= len(sizes) <= 5 or not all(map(str.isdecimal, sizes)):
        raise ValueError(
            f"{text} is not a pool's input: images, channels and 1 to 3 extents, as in 8x64x56x56"
        )
    return tuple(map(int, sizes))


@dataclass(frozen=True)
class PoolOperands:
    problem: PoolProblem
    x: Tensor  # Channels-last, which the kernels read as it lies.

    @classmethod
    def make(cls, problem: PoolProblem, device: torch.device, fill: str) -> "PoolOperands":
        images, channels, *extents = problem.shape
        wide = torch.empty(images, *extents, channels, device=device)
        FILLS[fill](wide, torch.Generator(device).manual_seed(0))
        return cls(problem, wide.to(DTYPES[problem.a]).movedim(-1, 1))

    @property
    def rotated_bytes(self) -> int:
        return self.x.nbytes

    def with_own_weights(self) -> "PoolOperands":
        """The same values, elsewhere in memory."""
        return replace(self, x=self.x.clone())

    def _call(self, module: Any, x: Tensor, out_dtype: torch.dtype) -> Tensor:
        window = [self.problem.kernel_size], [self.problem.stride], [self.problem.padding]
        if self.problem.pool == "max":
            return module.max_pool(x, *window)
        return module.avg_pool(x, *window, out_dtype=out_dtype)

    def run(self) -> Tensor:
        return self._call(window_operators, self.x, DTYPES[self.problem.out])

    def expected(self, change: Callable[[Tensor], Tensor] = Tensor.float) -> Tensor:
        """In fp32, for an input that `change` has been applied to."""
        return self._call(window_reference, change(self.x.float()), torch.float32)

    def bf16_call(self) -> Callable[[], Tensor]:
        pool = getattr(F, f"{self.problem.pool}_pool{self.problem.axes}d")
        window = self.problem.kernel_size, self.problem.stride, self.problem.padding
        return partial(pool, self.x.bfloat16(), *window)

    def copy_call(self) -> Callable[[], Tensor]:
        """It reads and writes as many bytes as the pool does."""
        return self.x.new_zeros(self.problem.nbytes // 2, dtype=torch.uint8).clone
