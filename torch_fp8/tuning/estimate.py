"""Tunes for a card that is not present, on the cost model alone."""

from collections.abc import Iterator, Sequence

import optuna

from torch_fp8 import _C, libraries
from torch_fp8.devices import Target, versions
from torch_fp8.tuning import disassembly, search
from torch_fp8.tuning.database import Entry
from torch_fp8.tuning.problem import Config, Problem


def estimate_all(
    problems: Sequence[Problem], target: Target, budget: search.Budget
) -> Iterator[Entry]:
    """Unlike the default rule, this knows how many blocks the compiled kernels leave room for."""
    library = libraries.path_of("amd")
    compiled = disassembly.read(library, target)
    resident = [compiled[kernel.name].resident_blocks for kernel in target.kernels]
    made_with = versions()
    for problem in problems:
        pairs = _C.model_candidates(str(library), target.name, problem, resident)
        modelled = {Config(*config): us for config, us in pairs}
        study = optuna.create_study(sampler=search.new_sampler())
        space = search.Space(modelled, has_tile_order=False)
        costs = search.minimize(study, space, modelled.__getitem__, budget)
        yield Entry(
            problem, target.compute_units, min(costs, key=costs.__getitem__), None, made_with
        )
