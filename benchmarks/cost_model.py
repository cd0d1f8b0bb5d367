"""How much slower the cost model's pick is than the best configuration, on random problems.

The best is sought only among those that the model ranks near its pick, so the loss may be more.
"""

import argparse
import json
import math
import random
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from torch_fp8 import _C, devices
from torch_fp8.cli.common import print_table
from torch_fp8.tuning import timing
from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import Config, Problem
from torch_fp8.tuning.steering import forced, observe_one

# Each kind's share of the problems, and its fields.
KINDS: dict[str, tuple[int, list[dict[str, Any]]]] = {
    "e4m3": (48, [{"scaling": each} for each in ("tensor", "row", "block")]),
    "other 8-bit": (
        20,
        [
            *({"scaling": each} for each in ("mx", "fine")),
            *({"a": each, "b": each} for each in ("e4m3fnuz", "e5m2", "int8")),
        ],
    ),
    "weight-only": (18, [{"a": "bf16", "scaling": each} for each in ("row", "block", "mx")]),
    "4-bit": (14, [{"a": "bf16", "b": each} for each in ("int4", "e2m1")]),
}
RANKED, DRAWN = 24, 5
PASS_US = 250


def draw(source: random.Random) -> tuple[str, Problem]:
    def between(least: float, most: float) -> int:
        return round(math.exp(source.uniform(math.log(least), math.log(most))))

    (kind,) = source.choices(list(KINDS), [share for share, _ in KINDS.values()])
    while True:
        m = between(*source.choice([(1, 64), (1, 64), (65, 512), (65, 512), (513, 8192)]))
        n, k = (256 * between(4, 112) for _ in range(2))
        problem = Problem(m, n, k, gated=source.random() < 0.12)
        problem = problem._replace(**source.choice(KINDS[kind][1]))
        if source.random() < 0.12:
            groups = source.choice([8, 16, 32, 64, 128])
            problem = problem._replace(groups=groups, m=between(groups / 8, 500 * groups))
        if n * k * max(problem.groups / 3, 1) < 1.7e8 and problem.operations < 5e11:
            return kind, problem


def measure(
    problem: Problem, device: torch.device, source: random.Random
) -> tuple[dict[Config, float], float]:
    """Each configuration's time, and the pick's over the best one's.

    The least of many noisy times is too low, so those two are timed again, as the tuner does.
    """
    torch.cuda.empty_cache()  # Each graph leaves a pool of its own.
    operands = Operands.make(problem, device)
    explanation = observe_one(operands.run)
    modelled = explanation.candidates
    least_us = modelled[explanation.config]
    ranked = [c for c in sorted(modelled, key=modelled.__getitem__) if modelled[c] < 1.6 * least_us]
    rest = source.sample(ranked[RANKED:], min(DRAWN, len(ranked[RANKED:])))
    configs = list(dict.fromkeys([explanation.config, *ranked[:RANKED], *rest]))
    count = timing.copies_to_leave_cache(
        operands.rotated_bytes, device, operands.problem.operations
    )
    count = min(count, max(math.ceil(3 * PASS_US / least_us), 2))
    copies = [operands, *(operands.with_own_weights() for _ in range(count - 1))]
    repeats = math.ceil(PASS_US / max(least_us, 5) / count)
    timers = [timing.Timer([forced(c)(x.run) for x in copies] * repeats, device) for c in configs]
    times = timing.median_times_us(timers, 3)
    ratio = 1.0
    if best := times.index(min(times)):
        pick_us, best_us = timing.median_times_us([timers[0], timers[best]], 7)
        ratio = max(pick_us / best_us, 1)
    return dict(zip(configs, times, strict=True)), ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, help="write every time, to fit the model to")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU.")
    device, source = devices.resolve(), random.Random(options.seed)
    print(f"{devices.describe(device)}, torch {torch.__version__}")
    _C.set_tuning_entries([])

    losses, records = defaultdict(list), []
    for kind, problem in [draw(source) for _ in range(options.problems)]:
        with torch.inference_mode():
            times, ratio = measure(problem, device, source)
        for name in (kind, "all"):
            losses[name].append(100 * (ratio - 1))
        records.append({"problem": problem.fields(), "times_us": list(times.items())})
    rows = [
        (name, len(each), statistics.mean(each), sorted(each)[len(each) * 9 // 10], max(each))
        for name, each in sorted(losses.items())
    ]
    print_table(["kind", "problems", "mean, % slower", "90th percentile", "worst"], rows)
    if options.json:
        options.json.write_text(json.dumps(records))


if __name__ == "__main__":
    main()
