"""Our GEMM's ratio to PyTorch on a GPU, for each class of shape in docs/performance.md."""

import argparse
import statistics
from collections import defaultdict
from pathlib import Path

import torch

from torch_fp8 import devices
from torch_fp8.bench import measure, report
from torch_fp8.cli.bench import print_results
from torch_fp8.cli.common import print_table
from torch_fp8.tuning.problem import Problem

# N and K of Llama 3 8B's four products, and of two of DeepSeek-V3's.
WEIGHTS = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (2112, 7168), (7168, 2048)]
ROWS = {"decode": (1, 16, 64), "middle": (256,), "prefill": (1024, 4096)}
# Groups, rows in each, N and K.
GROUPED = [
    (8, 16, 14336, 4096),
    (8, 512, 14336, 4096),
    (32, 128, 4096, 7168),
    (128, 16, 1536, 2048),
]


def classes(fp8: str) -> dict[str, list[Problem]]:
    base = Problem(1, 1, 1, fp8, fp8)

    def dense(template: Problem, size: str) -> list[Problem]:
        return [template._replace(m=m, n=n, k=k) for m in ROWS[size] for n, k in WEIGHTS]

    return {
        **{
            f"{size} {scaling}": dense(base._replace(scaling=scaling), size)
            for size in ROWS
            for scaling in ("tensor", "row", "block")
        },
        "prefill tensor fast_accum": dense(
            base._replace(scaling="tensor", fast_accum=True), "prefill"
        ),
        "grouped row": [base._replace(m=g * rows, n=n, k=k, groups=g) for g, rows, n, k in GROUPED],
        "decode weight-only": dense(base._replace(a="bf16", b="e4m3fn"), "decode"),
    }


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

    results, ratios = [], defaultdict(list)
    for name, problems in classes(devices.target_of(device).native_type).items():
        peer = "bf16" if "weight-only" in name else "fp8"
        settings = measure.Settings(peers=[peer])
        for problem in problems if set(options.words) <= set(name.split()) else []:
            (result,) = measure.measure(measure.make_operands(problem, device, settings), settings)
            results.append(result)
            if ratio := result.ratio(peer):
                ratios[name].append(ratio)
                if name == "decode row" and problem.m <= 16:
                    ratios[f"decode row, M = {problem.m}"].append(ratio)

    print_results(results)
    print(f"\n{machine}")
    rows = [
        (name, len(each), statistics.geometric_mean(each), min(each), max(each))
        for name, each in ratios.items()
    ]
    print_table(["class", "shapes", "ratio", "worst", "best"], rows)
    if options.json:
        report.write_json(options.json, results, machine)
    if options.plot:
        plot(
            options.plot,
            {name: each for name, each in ratios.items() if "M =" not in name},
            machine,
        )
    if any(result.time_us is None for result in results):
        raise SystemExit("A result was wrong.")


if __name__ == "__main__":
    main()
