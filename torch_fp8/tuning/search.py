"""Searches for a problem's fastest configuration, with optuna.

A candidate must be exact on small integers, which on gfx11 are not negative, as its WMMA is inexact
when signs differ. A gated one is checked with relu and timed with silu. One for attention must be
within the operator's bound on every element.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import optuna

from torch_fp8.tuning.candidates import Candidates
from torch_fp8.tuning.problem import VENDOR, Config

TILE_ORDERS = (8, 1, 2, 4, 16, 32)

# The cost model is not trusted to rank close candidates, only to rule out those this far behind.
_PLAUSIBLE = 3.0
# A candidate whose first sample is this far behind the best gets no more.
_HOPELESS = 1.08
_FINALISTS = 4
# On an H100, a kernel that only one of a layer's products uses takes about 2 us longer in a model
# than alone, to fetch its code. So the usual kernel wins unless it is slower by the less of these.
_USUAL_LEAD_US, _USUAL_LEAD_SHARE = 1.0, 0.03

optuna.logging.set_verbosity(optuna.logging.ERROR)


@dataclass(frozen=True)
class Budget:
    trials: int = 40
    seconds: float | None = None


@dataclass
class Result:
    config: Config
    time_us: float
    before_us: float | None  # Of what dispatch chose until now.
    vendor_us: float | None
    rejected: dict[Config, str] = field(default_factory=dict)


class Space:
    """The valid configurations, as optuna's parameters: a kernel, then what that kernel allows."""

    def __init__(self, modelled_us: dict[Config, float], has_tile_order: bool) -> None:
        self.ranked = sorted(modelled_us, key=modelled_us.__getitem__)
        self.orders = TILE_ORDERS if has_tile_order else TILE_ORDERS[:1]
        self._variants: dict[str, dict[str, Config]] = defaultdict(dict)
        for config in self.ranked:
            self._variants[config.kernel][self._variant(config)] = config

    @classmethod
    def of(cls, candidates: Candidates) -> "Space":
        modelled, problem = candidates.explanation.candidates, candidates.explanation.problem
        limit = _PLAUSIBLE * min(modelled.values())
        # The order of tiles can matter only if there are several along M.
        has_tiles = problem.m > 256 and not (problem.listed or problem.heads)
        ordered = candidates.device.type != "cpu" and has_tiles
        return cls({config: us for config, us in modelled.items() if us <= limit}, ordered)

    def __len__(self) -> int:
        return len(self.ranked) * len(self.orders)

    def __contains__(self, config: Config) -> bool:
        variants = self._variants.get(config.kernel, {})
        return self._variant(config) in variants and config.tile_order in self.orders

    @staticmethod
    def _variant(config: Config) -> str:
        return f"split_k={config.split_k} multicast={config.multicast}"

    def parameters(self, config: Config) -> dict[str, str | int]:
        variant = self._variant(config)
        return {"kernel": config.kernel, config.kernel: variant, "tile_order": config.tile_order}

    def config_of(self, parameters: dict[str, str | int]) -> Config:
        kernel = str(parameters["kernel"])
        config = self._variants[kernel][str(parameters[kernel])]
        return config._replace(tile_order=int(parameters["tile_order"]))

    def suggest(self, trial: optuna.Trial) -> Config:
        kernel = trial.suggest_categorical("kernel", list(self._variants))
        trial.suggest_categorical(kernel, list(self._variants[kernel]))
        trial.suggest_categorical("tile_order", self.orders)
        return self.config_of(trial.params)


def new_sampler() -> optuna.samplers.BaseSampler:
    return optuna.samplers.TPESampler(seed=0)


def _costs(study: optuna.Study, space: Space) -> dict[Config, float]:
    """From every worker's trials. A pruned trial's value is its one sample."""
    ended = (optuna.trial.TrialState.COMPLETE, optuna.trial.TrialState.PRUNED)
    trials = study.get_trials(deepcopy=False, states=ended)
    return {space.config_of(t.params): math.inf if t.value is None else t.value for t in trials}


def minimize(
    study: optuna.Study,
    space: Space,
    sample: Callable[[Config], float],
    budget: Budget,
    first: Iterable[Config] = (),
) -> dict[Config, float]:
    """The cost of each configuration tried: `first`, the cost model's favourites, the best one's
    tile orders, and then the sampler's."""
    wanted = min(budget.trials, len(space))
    favourites = space.ranked[: math.ceil((0.8 if len(space.orders) == 1 else 0.6) * budget.trials)]

    def enqueue(configs: Iterable[Config]) -> None:
        queued = [trial.system_attrs.get("fixed_params") for trial in study.get_trials(False)]
        for config in dict.fromkeys(configs):
            if config in space and space.parameters(config) not in queued:
                study.enqueue_trial(space.parameters(config))

    def objective(trial: optuna.Trial) -> float:
        config, costs = space.suggest(trial), _costs(study, space)
        if len(costs.keys() | {config}) >= wanted:
            study.stop()
        if config in costs:  # The sampler may repeat itself, which costs no measurement.
            return costs[config]
        if len(costs) == len(favourites):
            best = min(costs, key=costs.__getitem__)
            enqueue(best._replace(tile_order=order) for order in space.orders[1:])
        cost = sample(config)
        trial.report(cost, 0)
        if cost == math.inf or cost > _HOPELESS * min(costs.values(), default=math.inf):
            raise optuna.TrialPruned
        return statistics.median([cost, sample(config), sample(config)])

    if len(_costs(study, space)) < wanted:
        enqueue([*first, *favourites])
        study.optimize(objective, n_trials=math.ceil(1.25 * budget.trials), timeout=budget.seconds)
    return _costs(study, space)


def tune(
    candidates: Candidates,
    study: optuna.Study,
    budget: Budget,
    neighbours: Sequence[Config] = (),
    usual_kernel: str | None = None,
) -> Result:
    """`neighbours` are the winners of similar problems. `usual_kernel` is the one that the products
    before and after this one are likely to use."""
    explanation = candidates.explanation
    incumbent = explanation.config

    def sample(config: Config) -> float:
        candidates.keep_only([config])
        return candidates.sample_us(config) if candidates.admit(config) else math.inf

    def usual(configs: Iterable[Config]) -> list[Config]:
        return [config for config in configs if config.kernel == usual_kernel]

    space = Space.of(candidates)
    first = [incumbent, *neighbours, *usual(space.ranked)[:2]]
    costs = minimize(study, space, sample, budget, first)

    # One lucky sample must not pick the winner, so the best few are timed again, taking turns.
    ranked = sorted((c for c in costs if costs[c] < math.inf), key=costs.__getitem__)
    best_few = dict.fromkeys([incumbent, *ranked[:_FINALISTS], *usual(ranked)[:1]])
    finalists = list(filter(candidates.admit, best_few))
    if not finalists:
        raise RuntimeError(f"no configuration runs it: {candidates.rejected[incumbent]}")
    times = candidates.median_times_us(finalists + [VENDOR] * candidates.admit_vendor())
    best = min(finalists, key=times.__getitem__)
    limit_us = times[best] + min(_USUAL_LEAD_US, _USUAL_LEAD_SHARE * times[best])
    near = [c for c in usual(finalists) if times[c] < min(limit_us, times.get(VENDOR, math.inf))]
    best = min(near, key=times.__getitem__, default=best)
    before = times.get(VENDOR if explanation.vendor else incumbent)
    return Result(best, times[best], before, times.get(VENDOR), candidates.rejected)
