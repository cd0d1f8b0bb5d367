"""The instructions of one kernel, from llvm-objdump's listing."""

import enum
import functools
import re
from dataclasses import dataclass


class Kind(enum.Enum):
    """Each value matches the start of a mnemonic, and the first match counts."""

    MATRIX = r"v_(mfma|wmma)"
    LOAD = r"(global|buffer|flat|scratch)_load"
    STORE = r"(global|buffer|flat|scratch)_(store|atomic)"
    LDS_WRITE = r"ds_(write|store)"
    LDS_READ = r"ds_"
    SCALAR_LOAD = r"s_(buffer_)?load"
    HINT = r"s_(wait_alu|delay_alu|clause|waitcnt_dep)"  # These take no issue slot.
    WAIT = r"s_wait"
    BARRIER = r"s_barrier(_wait)?$"
    VECTOR = r"v_"
    SCALAR = r""


LDS = (Kind.LDS_READ, Kind.LDS_WRITE)


@functools.cache
def kind_of(name: str) -> Kind:
    return next(kind for kind in Kind if re.match(kind.value, name))


@dataclass(frozen=True, slots=True)
class Instruction:
    name: str
    operands: str
    target: int | None = None  # The index that a branch goes to.

    @property
    def kind(self) -> Kind:
        return kind_of(self.name)

    @property
    def addresses(self) -> int:
        """How many places one lane accesses."""
        return 2 if re.search(r"read2|write2|2addr", self.name) else 1

    @property
    def lane_bytes(self) -> int:
        """What one lane moves to or from memory."""
        if bits := re.search(r"_[biu](\d+)", self.name):
            return int(bits[1]) // 8 * self.addresses
        if words := re.search(r"dword(?:x(\d+))?", self.name):
            return 4 * int(words[1] or 1)
        return 2 if "short" in self.name else 1

    def leaves_in_flight(self) -> dict[str, int]:
        """For a wait, the most accesses that may stay outstanding: global, lds and scalar."""
        if self.name == "s_waitcnt":
            counts = {name: int(n) for name, n in re.findall(r"(\w+)\((\d+)\)", self.operands)}
            counters = {"global": "vmcnt", "lds": "lgkmcnt", "scalar": "lgkmcnt"}
            return {queue: counts[name] for queue, name in counters.items() if name in counts}
        if self.name.startswith("s_wait_"):  # gfx12 has one for each counter, and joined ones.
            value = int(self.operands, 0)
            names = self.name.split("_")[2:]
            values = [value >> 8, value & 63] if len(names) == 2 else [value]
            queues = {"loadcnt": "global", "dscnt": "lds", "kmcnt": "scalar"}
            return {queues[n]: v for n, v in zip(names, values, strict=True) if n in queues}
        return {}


Program = list[Instruction]


def parse(listing: str) -> Program:
    lines = re.findall(r"^\s+(\w+)(.*?)// ([0-9A-F]+):", listing, re.MULTILINE)
    index_of = {int(address, 16): index for index, (_, _, address) in enumerate(lines)}

    def target(name: str, operands: str, address: str) -> int | None:
        if not name.startswith(("s_branch", "s_cbranch")):
            return None
        # A branch counts words from the next instruction, in 16 signed bits.
        return index_of[int(address, 16) + 4 + 4 * ((int(operands) ^ 0x8000) - 0x8000)]

    return [Instruction(line[0], line[1].strip(), target(*line)) for line in lines]
