"""Counts LDS bank conflicts by working out each lane's addresses from the machine code.

An address is a function of the thread's index plus a part that all lanes share. That part moves
every lane's bank alike, so any scalar register that does not hold a constant reads as 0.
"""

import re
from collections import defaultdict
from collections.abc import Callable

from torch_fp8.machine_code.chips import Chip
from torch_fp8.machine_code.instructions import LDS, Instruction, Kind, Program


def _bitop3(x: int, y: int, z: int, table: int) -> int:
    def term(row: int) -> int:
        return (x if row & 4 else ~x) & (y if row & 2 else ~y) & (z if row & 1 else ~z)

    return sum(term(row) for row in range(8) if table >> row & 1)


# By mnemonic, less its prefix and its types. Addresses are small and positive, so that sign and
# width make no difference.
_OPERATIONS: dict[str, Callable[..., int]] = {
    "mov": lambda x: x,
    "and": lambda x, y: x & y,
    "or": lambda x, y: x | y,
    "xor": lambda x, y: x ^ y,
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "subrev": lambda x, y: y - x,
    "mul": lambda x, y: x * y,
    "mad": lambda x, y, z: x * y + z,
    "lshlrev": lambda shift, x: x << shift % 32,
    "lshrrev": lambda shift, x: x >> shift % 32,
    "bfe": lambda x, first, width: x >> first % 32 & (1 << width % 32) - 1,
    "and_or": lambda x, y, z: x & y | z,
    "or3": lambda x, y, z: x | y | z,
    "xor3": lambda x, y, z: x ^ y ^ z,
    "add3": lambda x, y, z: x + y + z,
    "xad": lambda x, y, z: (x ^ y) + z,
    "lshl_or": lambda x, shift, y: x << shift % 32 | y,
    "lshl_add": lambda x, shift, y: (x << shift % 32) + y,
    "add_lshl": lambda x, y, shift: x + y << shift % 32,
    "bitop3": _bitop3,
}


def _registers(operand: str) -> list[str]:
    if span := re.fullmatch(r"(\w)\[(\d+):(\d+)\]", operand):
        return [f"{span[1]}{i}" for i in range(int(span[2]), int(span[3]) + 1)]
    return [operand.partition(".")[0]]


class _Wave:
    """The registers whose values are known, lane by lane."""

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._known = {"v0": list(range(lanes))}

    def read(self, operand: str) -> list[int] | None:
        if re.fullmatch(r"-?\d+|0x\w+", operand):
            return [int(operand, 0) & 0xFFFFFFFF] * self._lanes
        is_scalar = re.fullmatch(r"s\d+|vcc_\w+", operand)
        return self._known.get(operand.removesuffix(".l"), [0] * self._lanes if is_scalar else None)

    def _result(self, name: str, sources: list[str]) -> list[int] | None:
        stem = re.fullmatch(
            r"(?:s_(mov)k?|v_(?:dual_)?(\w+?)(?:_nc|_lo|_co)?)(?:_[biue]\d+)+", name
        )
        operation = _OPERATIONS.get(stem[1] or stem[2]) if stem else None
        values = [value for source in sources if (value := self.read(source)) is not None]
        if operation is None or len(values) < len(sources):
            return None
        return [operation(*lane) & 0xFFFFFFFF for lane in zip(*values, strict=True)]

    def run(self, each: Instruction) -> None:
        if each.kind in (Kind.STORE, Kind.LDS_WRITE) or each.operands.endswith(" lds"):
            return
        if each.name.startswith(("s_cmp", "s_bitcmp")) or not each.operands:
            return
        results: dict[str, list[int] | None] = {}
        for part in f"{each.name} {each.operands}".split(" :: "):  # RDNA issues some in pairs.
            name, result, *sources = re.split(r",? (?:bitop3:)?", part)
            if "_co_" in name and name.startswith("v_"):
                del sources[0]  # The carry is a second result.
            written = _registers(result)
            value = self._result(name, sources) if len(written) == 1 else None
            results |= dict.fromkeys(written, None if result.endswith(".h") else value)
        for register, value in results.items():
            if value is None:
                self._known.pop(register, None)
            else:
                self._known[register] = value


def _extra_cycles(each: Instruction, addresses: list[int], chip: Chip) -> int:
    """LDS serves an access in phases, and only lanes of one phase can conflict."""
    size = max(each.lane_bytes // each.addresses, 4)
    is_wide_read = each.kind is Kind.LDS_READ and size >= 8 and each.addresses == 1
    banks = chip.banks if is_wide_read else 32
    words: dict[int, dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
    for lane, address in enumerate(addresses):
        if is_wide_read and size == 16:
            phase = lane // 32 * 4 + chip.phases[lane % 32 // 4]
        else:
            phase = lane // (4 * banks // size)
        for word in range(address // 4, (address + size) // 4):
            words[phase][word % banks].add(word)
    return each.addresses * sum(max(map(len, phase.values())) - 1 for phase in words.values())


def conflict_cycles(prologue: Program, lap: Program, chip: Chip) -> int | None:
    """What conflicts add to the first wave's lap, or None if an address cannot be worked out."""
    wave, total = _Wave(chip.wave), 0
    for each in prologue:
        wave.run(each)
    for each in lap:
        if each.kind in LDS:
            addresses = wave.read(re.split(",? ", each.operands)[each.kind is Kind.LDS_READ])
            if addresses is None:
                return None
            total += _extra_cycles(each, addresses, chip)
        wave.run(each)
    return total
