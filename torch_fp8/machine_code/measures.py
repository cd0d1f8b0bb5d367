"""The static measures of one GEMM kernel. Each is None where the kernel has no such part."""

import math
from dataclasses import dataclass

from torch_fp8.devices import Kernel
from torch_fp8.machine_code import bank_conflicts, issue_model
from torch_fp8.machine_code.chips import SIMDS, Chip
from torch_fp8.machine_code.flow import Flow
from torch_fp8.machine_code.instructions import LDS, Instruction, Kind, Program

LATENCIES = (500, 700, 900)  # Of global memory, in cycles.


@dataclass(frozen=True)
class Measures:
    # For a main loop that runs the same instructions for every problem:
    busy: float | None = None  # The matrix units' share of cycles, at the worst of LATENCIES.
    lds_load: float | None = None  # LDS cycles for each matrix cycle, conflicts included.
    lds_conflict_cycles: int | None = None  # In one wave's step.
    # From the main loop's end to the kernel's, for a whole tile of bf16 with no bias:
    instructions_per_output: float | None = None
    waiting_stores: int | None = None  # That wait for the store before.
    # Round trips to memory before the first load of an operand:
    scalar_trips: int | None = None
    vector_trips: int | None = None


def _trips(path: Program, kind: Kind, queue: str) -> int:
    """How often the path waits for an access of one kind that it has made since its last wait."""
    trips, pending = 0, 0
    for each in path:
        if each.kind is kind:
            pending += 1
        elif each.kind is Kind.WAIT and each.leaves_in_flight().get(queue, pending) < pending:
            trips, pending = trips + 1, 0
    return trips


def _is_dword_load(each: Instruction) -> bool:
    return each.kind is Kind.LOAD and each.lane_bytes == 4


def _epilogue(flow: Flow, last: int, outputs: int, loads_scales: bool) -> Program:
    """The longer of the ways that store each result in 16 bits with no loop, which is bf16's."""
    program = flow.program
    stores = {i for i, each in enumerate(program) if each.kind is Kind.STORE}
    pending, ways = {i for i in stores if program[i].lane_bytes == 16}, []
    # With scales to load, the shortest way would be that of a call with none.
    start = flow.shortest(last, lambda i: _is_dword_load(program[i])) if loads_scales else []
    last = start[-1] + 1 if start else last
    while pending:
        store = min(pending)
        path = start + flow.shortest(last, store.__eq__)
        path += flow.shortest(store, lambda i: program[i].name == "s_endpgm")
        pending -= {store, *path}
        if sum(each.lane_bytes for each in flow.at(stores.intersection(path))) == 2 * outputs:
            ways.append([each for each in flow.at(path) if each.kind is not Kind.HINT])
    return max(ways, key=len, default=[])


def _busy(lap: Program, kernel: Kernel, blocks: int, chip: Chip) -> float:
    waves = kernel.threads // chip.wave
    return min(issue_model.busy(lap, chip, waves, blocks, latency) for latency in LATENCIES)


def macs_per_cycle(program: Program, kernel: Kernel, blocks: int, chip: Chip) -> float:
    """Of a compute unit in the main loop, or 0 if the model cannot run that."""
    flow = Flow(program)
    lap = flow.at(flow.lap(flow.main_loop()))
    if not (cycles := sum(chip.matrix_cycles(each) for each in lap if each.kind is Kind.MATRIX)):
        return 0
    peak = SIMDS * math.prod(kernel.tile) / (cycles * kernel.threads / chip.wave)
    return peak * _busy(lap, kernel, blocks, chip)


def measure(program: Program, kernel: Kernel, blocks: int, chip: Chip) -> Measures:
    """`blocks` is how many the compute unit holds."""
    flow = Flow(program)
    loop = flow.main_loop()
    loads = (i for i in flow.leading_to(loop) if program[i].kind is Kind.LOAD)
    operand_loads = {i for i in loads if program[i].lane_bytes == 16}
    start = flow.at(flow.shortest(0, operand_loads.__contains__))
    trips = _trips(start, Kind.SCALAR_LOAD, "scalar"), _trips(start, Kind.LOAD, "global")
    indices = flow.lap(loop)
    lap = flow.at(indices)
    matrix_cycles = sum(chip.matrix_cycles(each) for each in lap if each.kind is Kind.MATRIX)
    if not matrix_cycles or not any(each.kind in LDS for each in lap):
        return Measures(scalar_trips=trips[0], vector_trips=trips[1])

    prologue = flow.at(flow.shortest(0, indices[0].__eq__))
    conflicts = bank_conflicts.conflict_cycles(prologue, lap, chip)
    lds_cycles = sum(chip.memory_cycles(each) for each in lap if each.kind in LDS)
    outputs = kernel.tile[0] * kernel.tile[1] // kernel.threads
    loads_scales = not kernel.features & {"block_scales", "fine_scales", "mx_scales"}
    epilogue = (
        [] if "gated" in kernel.required else _epilogue(flow, indices[-1], outputs, loads_scales)
    )
    stores = [i for i, each in enumerate(epilogue) if each.kind is Kind.STORE]
    # Only gfx9 counts stores with the loads.
    waits = _trips(epilogue[: stores[-1]], Kind.STORE, "global") * chip.is_cdna if stores else None
    return Measures(
        round(_busy(lap, kernel, blocks, chip), 3),
        round(SIMDS * (lds_cycles + (conflicts or 0)) / matrix_cycles, 3),
        conflicts,
        round(len(epilogue) / outputs, 2) if epilogue else None,
        waits,
        *trips,
    )
