"""Tensors for a problem of attention, calls on them, and the check of a result.

The tuner tries up to 64 parts of at least 64 keys, within 64 MiB of workspace, on up to 1 GiB of
cache. A problem has its queries rounded to a quarter of a doubling, and a paged one has their mean
number. A window limits the keys. A call takes the entry for its own number of sequences, or else
for up to half as many more, from a card with as many compute units.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_fp8 import attention_operators, attention_reference
from torch_fp8.formats import DTYPES, ceil_div
from torch_fp8.tuning.operands import FILLS
from torch_fp8.tuning.problem import Problem

# Shares of the weighted mean of the values' magnitudes: for weights in bf16, and scores in fp32.
BOUND = 2.0**-8 + 2.0**-14
_MOST_SCORES = 1 << 24  # That the reference writes out at once.
_MOST_TUNED_CACHE_BYTES = 1 << 30
_MARK = 224.0  # Every FP8 type has it.


def _marked(values: Tensor) -> Tensor:
    """The mean of many random values is below the bound, so a kernel could lose keys unnoticed.
    Each run of keys therefore gets one column that it dominates."""
    keys, size = values.shape[-2:]
    positions = torch.arange(keys, device=values.device)
    values[:, positions, positions * size // keys] = _MARK
    return values


@dataclass(frozen=True)
class AttentionOperands:
    problem: Problem
    q: Tensor
    k: Tensor
    v: Tensor
    scale_k: Tensor
    scale_v: Tensor
    out: Tensor
    paging: tuple[Tensor, ...] = ()  # The block table, the query offsets and the key lengths.

    @classmethod
    def make(
        cls, problem: Problem, device: torch.device, fill: str = "normal"
    ) -> "AttentionOperands":
        """Scales are powers of two. Pages lie in a random order."""
        generator, page = torch.Generator(device).manual_seed(0), problem.page_size or 1

        def empty(name: str, heads: int, tokens: int) -> Tensor:
            shape = (problem.m, heads, tokens, problem.k)
            return torch.empty(shape, dtype=DTYPES[name], device=device)

        # All are allocated before any is filled, so that a problem that cannot fit fails at once.
        room = ceil_div(problem.n, page) * page
        k, v = (empty(problem.b, problem.kv_heads, room) for _ in "kv")
        q = empty(problem.a, problem.heads, problem.queries)
        for data in (q, k, v):
            for sequence in data:
                wide = FILLS[fill](torch.empty(sequence.shape, device=device), generator)
                sequence.copy_(_marked(wide) if data is v and fill == "normal" else wide)
        paging: tuple[Tensor, ...] = ()
        if problem.page_size:
            order = torch.randperm(problem.m * room // page, generator=generator, device=device)
            q = q.transpose(1, 2).flatten(0, 1)
            by_page = (x.view(torch.uint8).unflatten(2, (-1, page)).transpose(1, 2) for x in (k, v))
            k, v = (x.flatten(0, 1)[order].view(DTYPES[problem.b]) for x in by_page)
            ends = torch.arange(1, problem.m + 1, device=device) * problem.queries
            table, lengths = order.argsort().view(problem.m, -1), torch.full_like(ends, problem.n)
            paging = (table.int(), ends.int(), lengths.int())
        shape = (2, *k.shape[:-1], 1) if problem.scaling == "row" else (2, 1)
        scales = torch.randint(-1, 2, shape, generator=generator, device=device).float().exp2()
        out = q.new_empty(q.shape, dtype=DTYPES[problem.out])
        return cls(problem, q, k, v, scales[0], scales[1], out, paging)

    @classmethod
    def for_tuning(cls, problem: Problem, device: torch.device) -> "AttentionOperands":
        """A server's block table has room for the longest sequence that it allows, which few have.
        So the sequences are shorter than the table if they would fill too much memory."""
        if not problem.page_size:
            return cls.make(problem, device)
        width = max(problem.n // problem.page_size, 1)
        affordable = _MOST_TUNED_CACHE_BYTES // (2 * problem.m * problem.kv_heads * problem.k)
        keys = min(width * problem.page_size, max(affordable, problem.queries))
        made = cls.make(problem._replace(n=keys), device)
        table, *rest = made.paging
        return replace(made, paging=(F.pad(table, (0, width - table.shape[1]), value=-1), *rest))

    @property
    def rotated_bytes(self) -> int:
        return self.k.nbytes + self.v.nbytes

    def with_own_weights(self) -> "AttentionOperands":
        """The same values, with the cache elsewhere in memory."""
        return replace(self, k=self.k.clone(), v=self.v.clone())

    def run(self) -> Tensor:
        name = "paged_attention" if self.paging else "attention"
        tensors = (self.q, self.k, self.v, *self.paging, None, self.scale_k, self.scale_v)
        return getattr(attention_operators, name)(*tensors, self.problem.causal, out=self.out)

    def by_sequence(self, x: Tensor) -> Tensor:
        """A tensor like `q`, as [sequences, heads, queries, size]."""
        return x.unflatten(0, (self.problem.m, -1)).transpose(1, 2) if self.paging else x

    def run_poisoned(self) -> Tensor:
        """Runs on an output of NaN, so that an element that is not written shows."""
        self.out.fill_(torch.nan)
        return self.by_sequence(self.run())

    def _dequantized(self, cache: Tensor, scale: Tensor) -> Iterator[Tensor]:
        """Each sequence's keys or values, as [kv_heads, keys, size]."""
        scale = scale.expand(*cache.shape[:-1], 1)
        for i in range(self.problem.m):
            if not self.paging:
                yield cache[i].float() * scale[i]
                continue
            pages = self.paging[0][i, : ceil_div(self.problem.n, self.problem.page_size)]
            wide = cache.view(torch.uint8)[pages].view(cache.dtype).float() * scale[pages]
            yield wide.transpose(0, 1).flatten(1, 2)[:, : self.problem.n]

    def _reference(self, change: Callable[[Tensor], Tensor]) -> Tensor:
        """For values that `change` has been applied to."""
        problem, q = self.problem, self.by_sequence(self.q)
        result, group = q.new_empty(q.shape, dtype=torch.float32), problem.heads // problem.kv_heads
        step = ceil_div(_MOST_SCORES, group * problem.n)
        caches = self._dequantized(self.k, self.scale_k), self._dequantized(self.v, self.scale_v)
        for i, (k, v) in enumerate(zip(*caches, strict=True)):
            k, v = k[:, None, None], change(v)[:, None, None]
            for head, first in product(range(problem.kv_heads), range(0, problem.queries, step)):
                rows = i, slice(head * group, (head + 1) * group), slice(first, first + step)
                later = max(problem.queries - first - step, 0) * problem.causal
                seen = slice(max(problem.n - later, 0))
                result[rows] = attention_reference.attention(
                    q[rows][None],
                    k[head, :, :, seen],
                    v[head, :, :, seen],
                    causal=problem.causal,
                    out_dtype=torch.float32,
                )[0]
        return result

    def checker(self) -> Callable[[Tensor], float]:
        """Gives the worst error of a result like `run_poisoned`'s, as a share of its bound."""
        expected, info = self._reference(Tensor.contiguous), torch.finfo(self.out.dtype)
        error = BOUND * self._reference(Tensor.abs)
        bound = error + info.eps / 2 * (expected.abs() + error).clamp(min=info.smallest_normal)

        def worst_error(result: Tensor) -> float:
            return ((result - expected).abs() / bound).nan_to_num(math.inf, math.inf).max().item()

        return worst_error

    def bf16_call(self) -> Callable[[], Tensor]:
        """PyTorch's attention on bf16 copies, which have no pages."""
        q, queries = self.by_sequence(self.q).bfloat16(), self.problem.queries
        k, v = (
            torch.stack([sequence.bfloat16() for sequence in self._dequantized(*each)])
            for each in ((self.k, self.scale_k), (self.v, self.scale_v))
        )
        # torch's own causal mask starts at the first key.
        is_causal = self.problem.causal and queries == self.problem.n
        mask = None
        if self.problem.causal and not is_causal and queries > 1:
            from torch.nn.attention.bias import causal_lower_right  # It is slow to import.

            mask = causal_lower_right(queries, self.problem.n)
        return lambda: F.scaled_dot_product_attention(q, k, v, mask, 0, is_causal, enable_gqa=True)
