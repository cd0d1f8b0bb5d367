"""Searches for a problem's fastest configuration, with optuna."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import optuna
import torch

from torch_fp8.tuning import timing
from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import Config, Problem
from torch_fp8.tuning.steering import observe, pinned

TILE_ORDERS = (8, 1, 2, 4, 16, 32)

# The cost model is not trusted to rank close candidates, only to rule out those this far behind.
_PLAUSIBLE = 3.0
_FINALISTS = 4
_PASS_US = 500.0  # Long enough that a graph's own launch is lost in it.


@dataclass(frozen=True)
class Budget:
    trials: int = 40
    seconds: float | None = None


@dataclass
class Outcome:
    problem: Problem
    config: Config
    time_us: float
    before_us: float | None  # Of what dispatch chose until now.
    rejected: dict[Config, str] = field(default_factory=dict)


class Space:
    """The valid configurations, as optuna's parameters: a kernel, then what that kernel allows."""

    def __init__(self, modelled_us: dict[Config, float], has_tile_order: bool) -> None:
        self.ranked = sorted(modelled_us, key=modelled_us.__getitem__)
        self._variants: dict[str, dict[str, Config]] = defaultdict(dict)
        for config in self.ranked:
            self._variants[config.kernel][self._variant(config)] = config
        self._orders = TILE_ORDERS if has_tile_order else TILE_ORDERS[:1]

    def __len__(self) -> int:
        return len(self.ranked) * len(self._orders)

    @staticmethod
    def _variant(config: Config) -> str:
        return f"split_k={config.split_k} multicast={config.multicast}"

    def parameters(self, config: Config) -> dict[str, str | int]:
        order = config.tile_order if config.tile_order in self._orders else self._orders[0]
        return {"kernel": config.kernel, config.kernel: self._variant(config), "tile_order": order}

    def suggest(self, trial: optuna.Trial) -> Config:
        kernel = trial.suggest_categorical("kernel", list(self._variants))
        variants = self._variants[kernel]
        config = variants[trial.suggest_categorical(kernel, list(variants))]
        return config._replace(tile_order=trial.suggest_categorical("tile_order", self._orders))


def minimize(space: Space, cost: Callable[[Config], float], budget: Budget) -> dict[Config, float]:
    """The cost of each configuration tried. The cost model's favourites go first."""
    costs: dict[Config, float] = {}

    def objective(trial: optuna.Trial) -> float:
        config = space.suggest(trial)
        if config not in costs:
            costs[config] = cost(config)
        if len(costs) >= min(budget.trials, len(space)):
            trial.study.stop()
        return costs[config]

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    for config in space.ranked[: math.ceil(0.7 * budget.trials)]:
        study.enqueue_trial(space.parameters(config))
    # The sampler may repeat itself, which costs no measurement.
    study.optimize(objective, n_trials=math.ceil(1.5 * budget.trials), timeout=budget.seconds)
    return costs


class _Bench:
    """Checks and times configurations of one problem."""

    def __init__(self, problem: Problem, device: torch.device) -> None:
        self.device = device
        self.rejected: dict[Config, str] = {}
        self._exact = Operands.make(problem, device, "integers")
        self._expected = self._exact.expected()
        first = Operands.make(problem, device)
        self.explanation = observe(first.run)[0]
        call_us = min(self.explanation.candidates.values())
        copies = timing.copies_to_leave_cache(first.b.nbytes, device)
        if device.type == "cpu":  # A long call has the weight in its cache for most of its time.
            copies = min(copies, math.ceil(20 * _PASS_US / call_us))
        calls = [first.run, *(first.with_own_weights().run for _ in range(copies - 1))]
        self._calls = calls * math.ceil(_PASS_US / max(call_us, 5) / copies)

    def timer(self, config: Config) -> timing.Timer:
        return timing.Timer([pinned(config, call) for call in self._calls], self.device)

    def cost(self, config: Config) -> float:
        """Infinite for a configuration that fails, or whose result is not exactly right."""
        try:
            result = pinned(config, self._exact.run_poisoned)()
            if torch.equal(result.float(), self._expected.float()):
                return timing.median_times_us([self.timer(config)], rounds=1)[0]
            self.rejected[config] = "its result is wrong"
        except RuntimeError as error:
            self.rejected[config] = str(error).partition("\n")[0]
        return math.inf


@torch.inference_mode()
def tune(problem: Problem, device: torch.device, budget: Budget) -> Outcome:
    bench = _Bench(problem, device)
    modelled, incumbent = bench.explanation.candidates, bench.explanation.config
    limit = _PLAUSIBLE * min(modelled.values())
    plausible = {config: us for config, us in modelled.items() if us <= limit}
    # The order of tiles can matter only if there are several along M.
    space = Space(plausible, has_tile_order=device.type != "cpu" and problem.m > 256)
    costs = minimize(space, bench.cost, budget)
    if incumbent not in costs:
        costs[incumbent] = bench.cost(incumbent)

    # One lucky sample must not pick the winner, so the best few are timed again, taking turns.
    ranked = sorted(costs, key=costs.__getitem__)
    finalists = [c for c in dict.fromkeys([incumbent, *ranked[:_FINALISTS]]) if costs[c] < math.inf]
    if not finalists:
        raise RuntimeError(f"no configuration runs {problem}: {bench.rejected[incumbent]}")
    medians = timing.median_times_us([bench.timer(config) for config in finalists], rounds=5)
    times = dict(zip(finalists, medians, strict=True))
    best = min(times, key=times.__getitem__)
    return Outcome(
        bench.explanation.problem, best, times[best], times.get(incumbent), bench.rejected
    )
