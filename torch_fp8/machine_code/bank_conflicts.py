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
    "cmp_gt": lambda x, y: x > y,
    "cmp_lt": lambda x, y: x < y,
    "cndmask": lambda x, y, mask: y if mask else x,
}
_BORROWS = {"sub": "v_cmp_lt_u32", "subrev": "v_cmp_gt_u32"}


def _registers(operand: str) -> list[str]:
    if span := re.fullmatch(r"(\w)\[(\d+):(\d+)\]", operand):
        return [f"{span[1]}{i}" for i in range(int(span[2]), int(span[3]) + 1)]
    return [operand.partition(".")[0]]


class _Wave:
    """The registers whose values are known, lane by lane."""

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._known = {"v0": list(range(lanes))}
        self._masks: set[str] = set()  # The scalar registers that hold a known bit for each lane.

    def read(self, operand: str) -> list[int] | None:
        if re.fullmatch(r"-?\d+|0x\w+", operand):
            return [int(operand, 0) & 0xFFFFFFFF] * self._lanes
        if operand.endswith(".h"):
            return None
        is_scalar = re.fullmatch(r"s\d+|vcc_\w+", operand)
        return self._known.get(_registers(operand)[0], [0] * self._lanes if is_scalar else None)

    def _result(self, name: str, sources: list[str]) -> list[int] | None:
        stem = re.fullmatch(
            r"(?:s_(mov)k?|v_(?:dual_)?(\w+?)(?:_nc|_lo|_co)?)(?:_[biue]\d+)+", name
        )
        operation = _OPERATIONS.get(stem[1] or stem[2]) if stem else None
        values = [value for source in sources if (value := self.read(source)) is not None]
        if operation is None or len(values) < len(sources) or re.search("[biu]64", name):
            return None
        if "cndmask" in name and (len(sources) < 3 or _registers(sources[2])[0] not in self._masks):
            return None
        return [operation(*lane) & 0xFFFFFFFF for lane in zip(*values, strict=True)]

    def run(self, each: Instruction) -> None:
        if each.kind in (Kind.STORE, Kind.LDS_WRITE) or each.operands.endswith(" lds"):
            return
        if each.name.startswith(("s_cmp", "s_bitcmp")) or not each.operands:
            return
        results: dict[str, list[int] | None] = {}
        masks = set()
        for part in f"{each.name} {each.operands}".split(" :: "):  # RDNA issues some in pairs.
            name, result, *sources = re.split(r",? (?:bitop3:)?", part)
            if re.match(r"v_\w+_co_", name):  # Its second result is a carry, or a borrow.
                carry = _registers(sources.pop(0))[0]
                results[carry] = self._result(_BORROWS.get(name.split("_")[1], ""), sources)
                masks.add(carry)
            first, *rest = _registers(result)
            results |= dict.fromkeys(rest)
            results[first] = None if result.endswith(".h") else self._result(name, sources)
            if name.startswith("v_cmp"):
                masks.add(first)
        for register, value in results.items():
            self._known.pop(register, None)
            self._masks.discard(register)
            if value is not None:
                self._known[register] = value
                self._masks |= masks & {register}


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
