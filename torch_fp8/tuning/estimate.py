"""Tunes for a card that is not present, on the cost model alone."""

from collections.abc import Iterator, Sequence

import optuna

from torch_fp8 import _C, libraries
from torch_fp8.devices import Kernel, Target, versions
from torch_fp8.machine_code import measures
from torch_fp8.machine_code.chips import chip_of
from torch_fp8.tuning import disassembly, search
from torch_fp8.tuning.database import Entry
from torch_fp8.tuning.problem import Config, Problem

# A smaller tile's loop waits for memory, which the cost model already allows for.
_LEAST_MEASURED_TILE = 128 * 64


def _facts(kernel: Kernel, code: disassembly.CompiledKernel, target: Target) -> tuple[int, float]:
    blocks = code.resident_blocks
    if kernel.tile[0] * kernel.tile[1] < _LEAST_MEASURED_TILE:
        return blocks, 0
    return blocks, measures.macs_per_cycle(code.program, kernel, blocks, chip_of(target.name))


def estimate_all(
    problems: Sequence[Problem], target: Target, budget: search.Budget
) -> Iterator[Entry]:
    """Unlike the default rule, this knows the compiled kernels' occupancy and main loops."""
    library = libraries.path_of("amd")
    compiled = disassembly.read(library, target)
    facts = [_facts(kernel, compiled[kernel.name], target) for kernel in target.kernels]
    made_with = versions()
    for problem in problems:
        pairs = _C.model_candidates(str(library), target.name, problem, facts)
        modelled = {Config(*config): us for config, us in pairs}
        study = optuna.create_study(sampler=search.new_sampler())
        space = search.Space(modelled, has_tile_order=False)
        costs = search.minimize(study, space, modelled.__getitem__, budget)
        yield Entry(
            problem, target.compute_units, min(costs, key=costs.__getitem__), None, made_with
        )
