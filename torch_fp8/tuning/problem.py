"""What is tuned, and what tuning chooses. The binding reads both as tuples in this order."""

import functools
from typing import Any, NamedTuple

from torch_fp8.formats import (
    DTYPES,
    FLOAT_DTYPES,
    FOUR_BIT_DTYPES,
    FP8_DTYPES,
    HALF_DTYPES,
    NAMES,
    packing,
)
from torch_fp8.four_bit import GROUPS, LEAST_GROUP
from torch_fp8.recipes import CONV_SCALINGS, EPILOGUE_LAYOUTS, RECIPES

SCALINGS = tuple(RECIPES)
CONV_TYPES = tuple(NAMES[dtype] for dtype in (*FP8_DTYPES, *HALF_DTYPES))
MULTICASTS = ("none", "a", "b")
MAX_EXTENT = 2_000_000_000
MAX_GROUPS = 1 << 20
MAX_LIST = 32
MAX_TAPS = 1 << 20
MAX_HEAD_SIZE = 256
MAX_KEYS = 1 << 30  # More would be rounded up past MAX_EXTENT.
ATTENTION_FIELDS = ("heads", "kv_heads", "queries", "page_size", "causal")
_FOUR_BIT_NAMES = frozenset(NAMES[dtype] for dtype in FOUR_BIT_DTYPES)
_RARE_FIELDS = ("row_major_b", "listed", "gated", "out_scaling", "taps", *ATTENTION_FIELDS)


class Problem(NamedTuple):
    m: int
    n: int
    k: int
    a: str = "e4m3fn"
    b: str = "e4m3fn"
    out: str = "bf16"
    scaling: str = "row"  # The name of a recipe.
    fast_accum: bool = False
    batch: int = 1
    groups: int = 0  # If not 0, `m` counts the rows of all groups.
    row_major_b: bool = False
    listed: bool = False  # A `gemm_list` of `batch` problems, of which this is the largest.
    gated: bool = False  # A `gated_gemm`, for which `n` counts the gate's and the up columns.
    out_scaling: str = "none"  # Of a gated result that the epilogue quantises.
    taps: int = 0  # If not 0, a `conv` with so many in its window, and `batch` groups.
    # If not 0, attention: `m` sequences have `n` keys each, in heads of size `k`. `a` is the type
    # of the queries, and `b` that of the keys and values.
    heads: int = 0
    kv_heads: int = 0
    queries: int = 0  # Of each sequence.
    page_size: int = 0  # If not 0, a `paged_attention`.
    causal: bool = False

    def __str__(self) -> str:
        words = [f"{self.m}x{self.n}x{self.k}", f"{self.a}*{self.b}->{self.out}", self.scaling]
        words += ["fast_accum"] * self.fast_accum
        words += ["row_major_b"] * self.row_major_b
        words += [f"{'list' if self.listed else 'batch'}={self.batch}"] * (
            self.batch > 1 or self.listed
        )
        words += [f"groups={self.groups}"] * (self.groups > 0)
        words += ["gated"] * self.gated
        words += [f"out_scaling={self.out_scaling}"] * (self.out_scaling != "none")
        words += [f"taps={self.taps}"] * (self.taps > 0)
        words += [f"heads={self.heads}/{self.kv_heads} queries={self.queries}"] * (self.heads > 0)
        words += [f"page_size={self.page_size}"] * (self.page_size > 0)
        words += ["causal"] * self.causal
        return " ".join(words)

    @property
    def out_columns(self) -> int:
        return self.n // 2 if self.gated else self.n

    @property
    def tap_columns(self) -> int:
        """The columns of a in memory."""
        return self.k // max(self.taps, 1)

    @property
    def operations(self) -> int:
        if self.heads:
            cut = min(self.queries, self.n)
            seen = cut * self.n - cut * (cut - 1) // 2 if self.causal else self.queries * self.n
            return 4 * self.m * self.heads * seen * self.k
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def nbytes(self) -> int:
        """Of the operands and the output. A group must have a row for its weight to count."""
        if self.heads:
            of_query = self.heads * (DTYPES[self.a].itemsize + DTYPES[self.out].itemsize)
            return self.m * self.k * (self.queries * of_query + 2 * self.n * self.kv_heads)
        a, b, out = (
            columns * DTYPES[name].itemsize // packing(DTYPES[name])
            for name, columns in zip(
                (self.a, self.b, self.out),
                (self.tap_columns, self.k, self.out_columns),
                strict=True,
            )
        )
        return self.batch * (self.m * (a + out) + max(min(self.groups, self.m), 1) * self.n * b)

    def fields(self) -> dict[str, Any]:
        """As files hold it: without the rare fields, unless they are set."""
        return {
            name: value
            for name, value in self._asdict().items()
            if name not in _RARE_FIELDS or value != self._field_defaults[name]
        }

    def check(self) -> "Problem":
        return checked_problem(*self)


def checked_problem(m: int, n: int, k: int, *kind: Any, **named: Any) -> Problem:
    """A large database has many sizes but few kinds, so those are checked once and shared."""
    are_whole = type(m) is type(n) is type(k) is int
    if not (are_whole and 0 < m <= MAX_EXTENT and 0 < n <= MAX_EXTENT and 0 < k <= MAX_EXTENT):
        for name, size in zip("mnk", (m, n, k), strict=True):
            check_count(name, size)
    problem = Problem._make((m, n, k, *_checked_kind(*kind, **named)))
    if problem.gated or problem.taps or problem.heads or problem.b in _FOUR_BIT_NAMES:
        _check_sizes(problem)
    return problem


def _check_sizes(problem: Problem) -> None:
    n, k = problem.n, problem.k
    if problem.gated and n % 2:
        raise ValueError(
            f"n is {n}, but it must be even in a gated problem: it counts the gate's columns and "
            "the up columns together"
        )
    for name, multiple in ((problem.a, GROUPS["mxfp4"]), (problem.b, LEAST_GROUP)):
        if k % multiple and DTYPES[name] in FOUR_BIT_DTYPES:
            raise ValueError(f"k is {k}, but for {name} it must be a multiple of {multiple}")
    if problem.taps and k % problem.taps:
        raise ValueError(
            f"k is {k}, but it must be a multiple of taps, which is {problem.taps}: it counts "
            "a group's channels for each tap"
        )
    if problem.heads:
        check_count("n, which counts the keys,", n, 1, MAX_KEYS)
    if problem.heads and (k % 16 or k > MAX_HEAD_SIZE):
        raise ValueError(
            f"k is {k}, but in attention it is the size of a head, which must be a multiple of 16 "
            f"up to {MAX_HEAD_SIZE}"
        )


def _check_types(kind: Problem) -> None:
    a, b = DTYPES[kind.a], DTYPES[kind.b]
    narrow, wide = sorted((a, b), key=lambda dtype: dtype.itemsize)
    widens = wide in HALF_DTYPES and narrow in (*FP8_DTYPES, DTYPES["int8"], wide)
    unpacks = b in FOUR_BIT_DTYPES and a in (*FP8_DTYPES, *HALF_DTYPES)
    unpacks |= kind.a == kind.b == "e2m1"
    is_integer = kind.a == kind.b == "int8"
    if not (widens or unpacks or is_integer or (a in FP8_DTYPES and b in FP8_DTYPES)):
        raise ValueError(f"{kind.a} cannot be multiplied by {kind.b}")
    if kind.a == "e2m1" and kind.scaling != "mx":
        raise ValueError(f"scaling is {kind.scaling}, but e2m1 inputs are MXFP4, so it must be mx")
    if unpacks and kind.row_major_b:
        raise ValueError(f"{kind.b} cannot be row-major")
    gives_sums = kind.out == "int32" and is_integer and kind.scaling == "tensor" and not kind.gated
    if DTYPES[kind.out] not in FLOAT_DTYPES and not gives_sums:
        raise ValueError(f"the output cannot be {kind.out}")


def _check_convolution(kind: Problem) -> None:
    if kind.groups or kind.listed or kind.gated or kind.row_major_b:
        raise ValueError(
            "a convolution has no list, gate or row-major b, and its groups are its batch"
        )
    _check_choice("a convolution's scaling", kind.scaling, CONV_SCALINGS)
    for name in (kind.a, kind.b):
        _check_choice("a convolution's type", name, CONV_TYPES)


def _check_attention(kind: Problem) -> None:
    features = (kind.groups, kind.listed, kind.gated, kind.row_major_b, kind.taps, kind.fast_accum)
    if kind.batch > 1 or any(features):
        raise ValueError(
            "attention has no batch, groups, list, gate, taps, row-major b or fast accumulation. "
            "m counts its sequences"
        )
    _check_choice("attention's scaling", kind.scaling, ("tensor", "row"))
    _check_choice("the type of the queries", kind.a, ("bf16", "fp16"))
    _check_choice("the type of the keys", kind.b, tuple(NAMES[dtype] for dtype in FP8_DTYPES))
    _check_choice("attention's output", kind.out, ("bf16", "fp16", "fp32"))
    check_count("kv_heads", kind.kv_heads)
    check_count("queries", kind.queries)
    if kind.heads % kind.kv_heads:
        raise ValueError(
            f"heads is {kind.heads}, but it must be a multiple of kv_heads, {kind.kv_heads}"
        )
    if kind.page_size % 8:
        raise ValueError(f"page_size is {kind.page_size}, but it must be a multiple of 8")


@functools.lru_cache(maxsize=1024, typed=True)
def _checked_kind(*fields: Any, **named: Any) -> tuple[Any, ...]:
    kind = Problem(1, 1, 1, *fields, **named)
    check_count("batch", kind.batch)
    check_count("groups", kind.groups, 0, MAX_GROUPS)
    for name in ("a", "b", "out"):
        _check_choice(name, getattr(kind, name), tuple(DTYPES))
    _check_choice("scaling", kind.scaling, SCALINGS)
    for name in ("fast_accum", "row_major_b", "listed", "gated", "causal"):
        _check_choice(name, getattr(kind, name), (False, True))
        flag: dict[str, Any] = {name: bool(getattr(kind, name))}  # A file may have 1 or 1.0.
        kind = kind._replace(**flag)
    for name in ("heads", "kv_heads", "queries", "page_size"):
        check_count(name, getattr(kind, name), 0)
    if kind.heads:
        _check_attention(kind)
    elif given := [name for name in ATTENTION_FIELDS if getattr(kind, name)]:
        raise ValueError(f"{given[0]} describes attention, so it needs heads")
    _check_types(kind)
    check_count("taps", kind.taps, 0, MAX_TAPS)
    if kind.taps:
        _check_convolution(kind)
    if kind.groups and kind.batch > 1:
        raise ValueError("a problem cannot have both groups and a batch")
    if kind.listed and (
        kind.groups or kind.fast_accum or kind.row_major_b or kind.batch > MAX_LIST
    ):
        raise ValueError(
            f"a list has at most {MAX_LIST} problems, and no groups, fast accumulation or "
            "row-major b"
        )
    if kind.gated and kind.listed:
        raise ValueError("a gated problem cannot be a list")
    _check_choice("out_scaling", kind.out_scaling, ("none", *EPILOGUE_LAYOUTS))
    if kind.out_scaling != "none" and not (kind.gated and DTYPES[kind.out] in FP8_DTYPES):
        raise ValueError(
            f"out_scaling is {kind.out_scaling}, which needs a gated problem with an FP8 output, "
            f"but this one {f'gives {kind.out}' if kind.gated else 'is not gated'}"
        )
    return kind[3:]


class Config(NamedTuple):
    kernel: str
    split_k: int = 1
    tile_order: int = 8  # Tiles are visited in bands of this many along M.
    multicast: str = "none"  # The operand that TMA multicasts to the two blocks of a cluster.

    def __str__(self) -> str:
        if self == POOL:
            return self.kernel
        if self.kernel == ATTENTION.kernel:
            return f"{self.kernel} split_k={self.split_k}"
        shared = "" if self.multicast == "none" else f" multicast={self.multicast}"
        return f"{self.kernel} split_k={self.split_k} tile_order={self.tile_order}{shared}"

    def check(self) -> "Config":
        if not isinstance(self.kernel, str) or not self.kernel.isprintable():
            raise ValueError(f"kernel is {self.kernel!r}, but it must be a name")
        check_count("split_k", self.split_k)
        check_count("tile_order", self.tile_order)
        _check_choice("multicast", self.multicast, MULTICASTS)
        return self


# Forcing this sends a call to the vendor's library.
VENDOR = Config("vendor")
# Attention chooses its kernel itself. Only `split_k` counts, which splits the keys.
ATTENTION = Config("attention")
# A pool has nothing to choose.
POOL = Config("pool")


def check_count(name: str, value: object, least: int = 1, most: int = MAX_EXTENT) -> None:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(
            f"{name} is {value!r}, but it must be a whole number from {least} to {most}"
        )


def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(
            f"{name} is {value!r}, but it must be one of {', '.join(map(str, choices))}"
        )
