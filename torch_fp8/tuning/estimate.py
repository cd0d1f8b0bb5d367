"""Tunes for a card that is not present, on the cost model alone."""

import re
from collections.abc import Iterable, Iterator, Sequence

import optuna

from torch_fp8 import _C, backend, libraries
from torch_fp8.devices import Kernel, Target, own_version
from torch_fp8.machine_code import disassembly, measures
from torch_fp8.machine_code.chips import chip_of
from torch_fp8.tuning import search
from torch_fp8.tuning.canonical import canonical
from torch_fp8.tuning.database import Entry
from torch_fp8.tuning.problem import Config, Problem

# A smaller tile's loop waits for memory, which the cost model already allows for.
_LEAST_MEASURED_TILE = 128 * 64

# As a code object's .comment section has it, up to the address of the compiler's repository.
_COMPILER = re.compile(rb"\0((?:[\w-]+ ){0,3})clang version (\d+(?:\.\d+)*)")


def made_with(code_objects: Iterable[bytes]) -> str:
    """What an estimate depends on, which torch and the runtime are no part of. ROCm's device
    libraries name their own compiler too, which is never newer than the one that read them."""
    found = {
        (x[1].decode(), x[2].decode()) for code in code_objects for x in _COMPILER.finditer(code)
    }
    compiler = "an unknown compiler"
    if found:
        vendor, version = max(found, key=lambda each: (*map(int, each[1].split(".")),))
        compiler = f"{vendor}clang {version}"
    return f"torch_fp8 {own_version()}, {compiler}, no ROCm runtime used"


def _facts(kernel: Kernel, code: disassembly.CompiledKernel, target: Target) -> tuple[int, float]:
    blocks = code.resident_blocks
    if kernel.tile[0] * kernel.tile[1] < _LEAST_MEASURED_TILE:
        return blocks, 0
    return blocks, measures.macs_per_cycle(code.program, kernel, blocks, chip_of(target.name))


def _modelled(
    problem: Problem, target: Target, facts: Sequence[tuple[int, float]]
) -> dict[Config, float]:
    pairs = _C.model_candidates(str(libraries.path_of("amd")), target.name, problem, list(facts))
    return {Config(*config): us for config, us in pairs}


def _canonical(problem: Problem, target: Target) -> Problem:
    """Only the target's own kernels can say whether it runs a list's problems one by one."""
    if not problem.listed:
        return canonical(problem)
    alone = canonical(problem._replace(listed=False, batch=1))
    listed = alone._replace(listed=True, batch=problem.batch)
    return listed if _modelled(listed, target, [(1, 0)] * len(target.kernels)) else alone


def distinct(problems: Iterable[Problem], target: Target) -> list[Problem]:
    """The problems as calls on the target look them up, each once and in their order."""
    backend.require_kernels()
    return list(dict.fromkeys(_canonical(problem, target) for problem in problems))


def estimate_all(
    problems: Sequence[Problem], target: Target, budget: search.Budget
) -> Iterator[Entry]:
    """Unlike the default rule, this knows the compiled kernels' occupancy and main loops. The
    problems come from `distinct`."""
    library = libraries.path_of("amd")
    compiled = disassembly.read(library, target)
    facts = [_facts(kernel, compiled[kernel.name], target) for kernel in target.kernels]
    versions = made_with(disassembly.code_objects(library, target.name))
    for problem in problems:
        if not (modelled := _modelled(problem, target, facts)):
            raise ValueError(f"no {target.name} kernel can run {problem}")
        study = optuna.create_study(sampler=search.new_sampler())
        space = search.Space(modelled, has_tile_order=False)
        costs = search.minimize(study, space, modelled.__getitem__, budget)
        yield Entry(
            problem, target.compute_units, min(costs, key=costs.__getitem__), None, versions
        )
