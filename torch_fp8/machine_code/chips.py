"""What the measures assume of a compute unit, which on RDNA is a workgroup processor."""

import math
import re
from dataclasses import dataclass

from torch_fp8.machine_code.instructions import Instruction, Kind

SIMDS = 4


@dataclass(frozen=True)
class Chip:
    wave: int
    half_macs: int  # A SIMD's fp16 multiply-adds in a cycle, from the data sheet.
    banks: int = 32  # For reads of 8 bytes or more. Other accesses have 32.
    # For each four of 32 lanes, the phase in which LDS serves their 16-byte read.
    phases: tuple[int, ...] = (0, 1, 2, 3, 1, 0, 3, 2)

    @property
    def is_cdna(self) -> bool:
        return self.wave == 64

    @property
    def issue_cycles(self) -> int:
        return 4 if self.is_cdna else 1

    def matrix_cycles(self, each: Instruction) -> int:
        macs = math.prod(map(int, re.findall(r"(\d+)x(\d+)x(\d+)", each.name)[0]))
        if "x8bf16" in each.name:  # gfx908's runs at half the rate.
            return 2 * macs // self.half_macs
        if "cbsz:4 blgp:4" in each.operands:  # Both operands are FP4.
            return macs // (4 * self.half_macs)
        # Before CDNA3 and RDNA4, int8 runs at the rate of fp16.
        doubles = re.search("fp8|bf8|f8f6f4|iu?8", each.name) and self.half_macs >= 256
        return macs // (self.half_macs * (2 if doubles else 1))

    def memory_cycles(self, each: Instruction) -> float:
        """For which an access holds LDS, with no conflicts, or the vector cache's port."""
        rate = {Kind.LOAD: 64, Kind.LDS_WRITE: 128, Kind.LDS_READ: 4 * self.banks}[each.kind]
        return self.wave * max(each.lane_bytes, 4) / (rate if self.is_cdna else 2 * rate)


_CHIPS = {
    "gfx950": Chip(64, 512, 64, (0, 1, 1, 0, 1, 0, 0, 1)),
    "gfx942": Chip(64, 256),
    "gfx90": Chip(64, 128),
    "gfx10": Chip(32, 32),
    "gfx11": Chip(32, 128),
    "gfx12": Chip(32, 256, phases=(0, 0, 1, 1, 2, 2, 3, 3)),
}


def chip_of(target: str) -> Chip:
    return next(chip for prefix, chip in _CHIPS.items() if target.startswith(prefix))
