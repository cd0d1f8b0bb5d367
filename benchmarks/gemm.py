"""Our GEMM's ratio to its peers on a GPU, for each class of shape in docs/performance.md.

DeepGEMM and Humming are peers too if they are installed. They compile for each shape.
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import peers
import shapes
import torch

from torch_fp8 import devices
from torch_fp8.bench import measure, report
from torch_fp8.cli.bench import print_results
from torch_fp8.cli.common import print_table
from torch_fp8.tuning.problem import Problem

# N and K of Llama 3 8B's four products, and of two of DeepSeek-V3's.
TUNED_WEIGHTS = [
    (6144, 4096),
    (4096, 4096),
    (28672, 4096),
    (4096, 14336),
    (2112, 7168),
    (7168, 2048),
]
TUNED_ROWS = {"decode": (1, 16, 64), "middle": (256,), "prefill": (1024, 4096)}
# Groups, rows in each, N and K.
GROUPED = [
    (8, 16, 14336, 4096),
    (8, 512, 14336, 4096),
    (32, 128, 4096, 7168),
    (128, 16, 1536, 2048),
]


class Class(NamedTuple):
    name: str
    problems: list[Problem]
    peers: Sequence[str]


def dense(kind: Problem, rows: Sequence[int], weights: Sequence[tuple[int, int]]) -> list[Problem]:
    return [kind._replace(m=m, n=n, k=k) for m in rows for n, k in weights]


def usual_classes(base: Problem) -> Iterator[Class]:
    for tuning, sizes, weights in (
        ("untuned", shapes.ROWS, shapes.WEIGHTS),
        ("tuned", TUNED_ROWS, TUNED_WEIGHTS),
    ):
        for size, rows in sizes.items():
            for scaling in ("tensor", "row", "block"):
                problems = dense(base._replace(scaling=scaling), rows, weights)
                optional = ["deep_gemm"] * (scaling == "block" and tuning == "untuned")
                yield Class(f"{tuning} {size} {scaling}", problems, ["fp8", *optional])
    fast = base._replace(scaling="tensor", fast_accum=True)
    yield Class(
        "tuned prefill tensor fast_accum",
        dense(fast, TUNED_ROWS["prefill"], TUNED_WEIGHTS),
        ["fp8"],
    )
    weight_only = dense(base._replace(a="bf16", b="e4m3fn"), TUNED_ROWS["decode"], TUNED_WEIGHTS)
    yield Class("tuned decode weight-only", weight_only, ["bf16"])
    grouped = [base._replace(m=g * rows, n=n, k=k, groups=g) for g, rows, n, k in GROUPED]
    yield Class("tuned grouped row", grouped, ["fp8"])
    yield Class(
        "untuned grouped block", [x._replace(scaling="block") for x in grouped], ["deep_gemm"]
    )


def other_classes(base: Problem) -> Iterator[Class]:
    kinds: dict[str, dict[str, Any]] = {
        "mx": {"scaling": "mx"},
        "1x128": {"scaling": "fine"},
        "fnuz": {"a": "e4m3fnuz", "b": "e4m3fnuz"},
        "e5m2": {"a": "e5m2", "b": "e5m2"},
        "int8": {"a": "int8", "b": "int8"},
        **{
            f"weight-only {x}": {"a": "bf16", "b": "e4m3fn", "scaling": x}
            for x in ("row", "block", "mx")
        },
    }
    for name, kind in kinds.items():
        for size, rows in shapes.ROWS.items():
            problems = dense(base._replace(**kind), rows, shapes.WEIGHTS[1::3])
            optional = ["int_mm"] * (name == "int8" and size == "prefill")
            yield Class(f"other {size} {name}", problems, ["bf16", *optional])
    # For 4 bits, tensor stands for MXFP4, and row for NVFP4 and for zero points.
    kinds = {
        "int4": {"a": "bf16", "b": "int4"},
        "mxfp4": {"a": "bf16", "b": "e2m1", "scaling": "tensor"},
        "nvfp4": {"a": "bf16", "b": "e2m1"},
        "fp8-by-int4": {"b": "int4"},
    }
    for name, kind in kinds.items():
        for size, rows in {
            "8-rows": (1, 7),
            "32-rows": (13, 29),
            "prefill": shapes.ROWS["prefill"],
        }.items():
            problems = dense(base._replace(**kind), rows, shapes.WEIGHTS[-4:])
            optional = ["humming"] * (name == "int4" and size != "prefill")
            yield Class(f"4-bit {size} {name}", problems, ["bf16", *optional])


def plot(path: Path, ratios: dict[str, list[float]], machine: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.barh(
        list(ratios),
        [statistics.geometric_mean(each) for each in ratios.values()],
        color="#9ecae1",
        label="geometric mean",
    )
    points = [(ratio, row) for row, each in enumerate(ratios.values()) for ratio in each]
    x, y = zip(*points, strict=True)
    axes.scatter(x, y, s=8, color="#08519c", label="one shape", zorder=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set(xlabel="PyTorch's time over ours", title=machine)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "words", nargs="*", help="run only the classes that have all of these words"
    )
    parser.add_argument("--json", type=Path, help="write every result")
    parser.add_argument("--plot", type=Path, help="draw the ratios")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU. For the CPU, run benchmarks/cpu.py.")
    device = devices.resolve()
    machine = f"{devices.describe(device)}, torch {torch.__version__}"

    peers.add_installed()
    fp8 = devices.target_of(device).native_type
    base = Problem(1, 1, 1, fp8, fp8)

    results, ratios = [], defaultdict(list)
    for name, problems, wanted in (*usual_classes(base), *other_classes(base)):
        settings = measure.Settings(peers=[peer for peer in wanted if peer in measure.PEERS])
        for problem in problems if set(options.words) <= set(name.split()) else []:
            (result,) = measure.measure(measure.make_operands(problem, device, settings), settings)
            results.append(result)
            for peer in settings.peers:
                if ratio := result.ratio(peer):
                    ratios[name, peer].append(ratio)

    if not results:
        parser.error(f"no class has all of these words: {' '.join(options.words)}")
    print_results(results)
    print(f"\n{machine}")
    rows = [
        (*key, len(each), statistics.geometric_mean(each), min(each), max(each))
        for key, each in ratios.items()
    ]
    print_table(["class", "peer", "shapes", "ratio", "worst", "best"], rows)
    if options.json:
        report.write_json(options.json, results, machine)
    if options.plot:
        plot(
            options.plot,
            {name: each for (name, peer), each in ratios.items() if peer == "fp8"},
            machine,
        )
    if any(result.time_us is None for result in results):
        raise SystemExit("A result was wrong.")


if __name__ == "__main__":
    main()
