"""Benchmark results as JSON, as a plot, and against an earlier run."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch_fp8 import files
from torch_fp8.bench.measure import AnyProblem, Result
from torch_fp8.bench.pools import PoolProblem
from torch_fp8.tuning import database
from torch_fp8.tuning.problem import Problem

FORMAT_VERSION = 1
MAX_FILE_BYTES = 64 << 20


def record_of(result: Result) -> dict[str, Any]:
    return {
        "problem": result.problem.fields(),
        "config": result.config._asdict(),
        "source": result.source,
        "error": result.error if result.error != math.inf else "not finite",
        "time_us": result.time_us,
        "tflops": result.tflops,
        "gigabytes_per_second": result.gigabytes_per_second,
        "peer_us": result.peer_us,
    }


def write_json(path: Path, results: Sequence[Result], machine: str) -> None:
    records = [record_of(result) for result in results]
    document = {"version": FORMAT_VERSION, "machine": machine, "results": records}
    with files.replacing(path) as file:
        file.write(f"{json.dumps(document, indent=1)}\n".encode())


def _best(times: Sequence[tuple[AnyProblem, float | None]]) -> dict[AnyProblem, float]:
    timed = [(problem, time_us) for problem, time_us in times if time_us]
    return dict(sorted(timed, key=lambda pair: pair[1], reverse=True))


def read_times(path: Path) -> tuple[str, dict[AnyProblem, float]]:
    """The machine of an earlier run, and its best time for each problem."""
    try:
        document = json.loads(files.content_of(path, MAX_FILE_BYTES))
        if document["version"] != FORMAT_VERSION:
            raise ValueError(f"it has format version {document['version']!r}, not {FORMAT_VERSION}")
        times = [
            (
                (PoolProblem if "pool" in r["problem"] else Problem)(**r["problem"]).check(),
                None if r["time_us"] is None else database.time_in(r, "time_us"),
            )
            for r in document["results"]
        ]
        return document["machine"], _best(times)
    except KeyError as error:
        raise ValueError(f"{path} is not a benchmark's JSON: {error} is missing") from error
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a benchmark's JSON: {error}") from error


def compare(
    results: Sequence[Result], earlier: dict[AnyProblem, float]
) -> dict[AnyProblem, tuple[float, float]]:
    """The earlier and the present best time of each problem that both runs have."""
    now = _best([(result.problem, result.time_us) for result in results])
    return {
        result.problem: (earlier[result.problem], now[result.problem])
        for result in results
        if result.problem in earlier and result.problem in now
    }


def plot(path: Path, results: Sequence[Result], machine: str) -> None:
    """A bar for each result: its ratio to each peer or, where no peer ran, its TFLOP/s."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.5 + 0.3 * len(results)), layout="constrained")
    axes = figure.subplots()
    peers = sorted({peer for result in results for peer in result.peer_us})
    series = {f"PyTorch {peer}": [r.ratio(peer) or 0 for r in results] for peer in peers}
    series = series or {"torch_fp8": [result.tflops or 0 for result in results]}
    height = 0.8 / len(series)
    for index, (name, values) in enumerate(series.items()):
        axes.barh([row + index * height for row in range(len(results))], values, height, label=name)
    forced = [f"\n{r.config}" * (r.source == "forced") for r in results]
    axes.set_yticks(
        range(len(results)),
        [f"{r.problem}{extra}" for r, extra in zip(results, forced, strict=True)],
        fontsize=7,
    )
    axes.invert_yaxis()
    if peers:
        axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="the peer's time over ours" if peers else "TFLOP/s", title=machine)
    axes.legend()
    with files.replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower() or None)
