"""How near the tuner's default budget comes to an exhaustive search, beside a random one."""

import random
import statistics
import tempfile
import time
from pathlib import Path

import optuna
import torch

from torch_fp8 import _C, devices
from torch_fp8.cli.common import print_table
from torch_fp8.tuning import search, studies
from torch_fp8.tuning.candidates import Candidates
from torch_fp8.tuning.problem import Config, Problem

PROBLEMS = [
    Problem(1, 5120, 5120),
    Problem(8, 3072, 8192, scaling="block"),
    Problem(24, 13824, 5120, scaling="tensor"),
    Problem(48, 2560, 9728, "bf16"),
    Problem(96, 5120, 13824),
    Problem(160, 7680, 2560, scaling="block"),
    Problem(224, 3072, 3072, scaling="tensor"),
    Problem(384, 1280, 1024),
]


def best_of(candidates: Candidates, configs: list[Config], costs: dict[Config, float]) -> Config:
    """With the tuner's own care over the finalists."""
    finalists = list(filter(candidates.admit, sorted(configs, key=costs.__getitem__)[:4]))
    times = candidates.median_times_us(finalists)
    return min(times, key=times.__getitem__)


def compare(
    problem: Problem, device: torch.device, journal: Path
) -> tuple[Problem, int, float, float, float, float]:
    began, budget = time.perf_counter(), search.Budget()
    candidates = Candidates(problem, device)
    study = optuna.create_study(storage=studies.connect(str(journal)), sampler=search.new_sampler())
    tuned = search.tune(candidates, study, budget).config
    seconds = time.perf_counter() - began

    orders = search.Space.of(candidates).orders
    modelled = candidates.explanation.candidates
    every = [config._replace(tile_order=order) for config in modelled for order in orders]
    costs = {}
    for config in every:
        candidates.keep_only([])
        costs[config] = candidates.sample_us(config) if candidates.admit(config) else float("inf")
    drawn = random.Random(0).sample(every, min(budget.trials, len(every)))
    best, lucky = best_of(candidates, every, costs), best_of(candidates, drawn, costs)
    picks = [tuned, lucky, candidates.explanation.config]
    times = candidates.median_times_us(
        list(filter(candidates.admit, dict.fromkeys([best, *picks])))
    )
    ours, chance, untuned = (100 * (times[pick] / times[best] - 1) for pick in picks)
    return problem, len(every), seconds, ours, chance, untuned


if __name__ == "__main__":
    gpu = devices.resolve()
    print(f"{devices.describe(gpu)}, torch {torch.__version__}")
    _C.set_tuning_entries([])  # No search starts from a stored answer.
    with torch.inference_mode(), tempfile.TemporaryDirectory() as folder:
        # Loading the libraries is paid once.
        search.tune(Candidates(Problem(16, 256, 256), gpu), optuna.create_study(), search.Budget(2))
        rows = [compare(problem, gpu, Path(folder, "journal")) for problem in PROBLEMS]
    means = [float(statistics.mean(column)) for column in list(zip(*rows, strict=True))[1:]]
    header = ["problem", "configurations", "tuner, s", "tuner, % slower", "random, %", "untuned, %"]
    print_table(header, [*rows, ("mean", *means)])
