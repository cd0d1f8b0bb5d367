"""The timings and the tuning that `torch_fp8-check --report` adds to its checks."""

import torch

from torch_fp8.bench import measure
from torch_fp8.cli import progress
from torch_fp8.devices import target_of
from torch_fp8.tuning import database, session, workloads
from torch_fp8.tuning.problem import VENDOR, Problem
from torch_fp8.verification.report import Report


def problems_for(device: torch.device) -> list[Problem]:
    """The layers of one common model, from decoding to prefill."""
    on_cpu, native = device.type == "cpu", target_of(device).native_type
    weights = (
        workloads.CPU_MODELS["BERT base"] if on_cpu else workloads.GPU_MODELS["Llama 3 8B"][:4]
    )
    return [
        Problem(m, n, k, native, native, scaling=scaling)
        for scaling in ("tensor", "row", "block")
        for n, k in weights
        for m in ((1, 128) if on_cpu else (1, 16, 256, 4096))
    ]


def tune(problems: list[Problem], device: torch.device, report: Report) -> None:
    """Into the user's database, so that a second run goes on where the first one ended."""
    target, folder = target_of(device), database.user_folder()
    try:
        if left := session.untuned(problems, device, folder):
            with progress.shown("Tuning", len(left)) as step:
                for outcome in session.tune_all(left, [device], session.Settings(), folder):
                    step(outcome.problem)
                    for config, reason in outcome.rejected.items():
                        notes = report.skipped if config == VENDOR else report.checks
                        notes[f"{outcome.problem} with {config}"] = reason
                    if not outcome.entry:
                        report.skipped[f"tuning {outcome.problem}"] = outcome.failure
    finally:
        report.entries = session.measured(target, folder)


def time(problems: list[Problem], device: torch.device, report: Report) -> None:
    settings = measure.Settings()
    with progress.shown("Timing", len(problems), before=True) as step:
        for problem in problems:
            step(problem)
            try:
                (result,) = measure.measure(
                    measure.make_operands(problem, device, settings), settings
                )
            except torch.OutOfMemoryError:
                report.skipped[f"timing {problem}"] = "out of memory"
                continue
            report.timings.append(result)
            if result.time_us is None:
                report.checks[f"{problem} with {result.config}"] = "its result is wrong"
