"""What is tuned, and what tuning chooses. The binding reads both as tuples in this order."""

from typing import NamedTuple

from torch_fp8.formats import DTYPES, FP8_DTYPES, HALF_DTYPES

# `fine` has a scale for each row of a, each column of b and each 128 of K.
SCALINGS = ("tensor", "row", "block", "fine", "mx")
MULTICASTS = ("none", "a", "b")
MAX_EXTENT = 2_000_000_000


class Problem(NamedTuple):
    m: int
    n: int
    k: int
    a: str = "e4m3fn"
    b: str = "e4m3fn"
    out: str = "bf16"
    scaling: str = "row"
    fast_accum: bool = False
    batch: int = 1
    groups: int = 0  # If not 0, `m` counts the rows of all groups.

    def __str__(self) -> str:
        words = [f"{self.m}x{self.n}x{self.k}", f"{self.a}*{self.b}->{self.out}", self.scaling]
        words += ["fast_accum"] * self.fast_accum
        words += [f"batch={self.batch}"] * (self.batch > 1)
        words += [f"groups={self.groups}"] * (self.groups > 0)
        return " ".join(words)

    def check(self) -> "Problem":
        for name in ("m", "n", "k", "batch", "groups"):
            _check_count(name, getattr(self, name), 0 if name == "groups" else 1)
        for name in ("a", "b", "out"):
            _check_choice(name, getattr(self, name), tuple(DTYPES))
        _check_choice("scaling", self.scaling, SCALINGS)
        _check_choice("fast_accum", self.fast_accum, (False, True))
        narrow, wide = sorted((DTYPES[self.a], DTYPES[self.b]), key=lambda dtype: dtype.itemsize)
        widens = wide in HALF_DTYPES and (narrow.itemsize == 1 or narrow == wide)
        if not widens and not (narrow in FP8_DTYPES and wide in FP8_DTYPES):
            raise ValueError(f"{self.a} cannot be multiplied by {self.b}")
        if self.out == "int8":
            raise ValueError("the output cannot be int8")
        if self.groups and self.batch > 1:
            raise ValueError("a problem cannot have both groups and a batch")
        return self


class Config(NamedTuple):
    kernel: str
    split_k: int = 1
    tile_order: int = 8  # Tiles are visited in bands of this many along M.
    multicast: str = "none"  # The operand that two neighbouring blocks load together.

    def __str__(self) -> str:
        shared = "" if self.multicast == "none" else f" multicast={self.multicast}"
        return f"{self.kernel} split_k={self.split_k} tile_order={self.tile_order}{shared}"

    def check(self) -> "Config":
        if not isinstance(self.kernel, str) or not self.kernel.isprintable():
            raise ValueError(f"kernel is {self.kernel!r}, but it must be a name")
        _check_count("split_k", self.split_k, 1)
        _check_count("tile_order", self.tile_order, 1)
        _check_choice("multicast", self.multicast, MULTICASTS)
        return self


def _check_count(name: str, value: object, least: int) -> None:
    if type(value) is not int or not least <= value <= MAX_EXTENT:
        raise ValueError(
            f"{name} is {value!r}, but it must be a whole number from {least} to {MAX_EXTENT}"
        )


def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(
            f"{name} is {value!r}, but it must be one of {', '.join(map(str, choices))}"
        )
