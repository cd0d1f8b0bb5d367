"""torch_fp8-check: says whether this installation works, in text that suits a bug report."""

import argparse
import os
import platform
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from torch_fp8 import backend, devices, files, libraries, verification
from torch_fp8.cli import common, survey
from torch_fp8.machine_code import disassembly
from torch_fp8.override import end_overrides
from torch_fp8.tuning import database
from torch_fp8.verification.report import PASSED, UNFINISHED, Report

_VARIABLES = (
    "TORCH_FP8_",
    "HSA_OVERRIDE_GFX_VERSION",
    "HIP_VISIBLE",
    "ROCR_VISIBLE",
    "CUDA_VISIBLE",
)


def make_parser() -> common.Parser:
    parser = common.Parser(
        prog="torch_fp8-check",
        description="Describes this installation, and runs every kernel against the reference. It "
        "exits with status 1 if anything is wrong.",
    )
    parser.add_argument(
        "--device", metavar="D", help="cpu, cuda or cuda:N (default: the GPU, if there is one)"
    )
    parser.add_argument(
        "-v",
        "--verbose",
        action="store_true",
        help="name each check before it runs, to find one that crashes",
    )
    parser.add_argument(
        "--report",
        type=files.user_path,
        metavar="FILE",
        help="also tune and time common problems, and write it all to a file for a bug report",
    )
    return parser


def _versions() -> str:
    runtime = (
        f"ROCm {torch.version.hip}"
        if torch.version.hip
        else f"CUDA {torch.version.cuda}"
        if torch.version.cuda
        else "no GPU runtime"
    )
    return f"{devices.versions()} ({runtime}), Python {platform.python_version()}"


def _print_installation() -> None:
    print(f"Versions: {_versions()}")
    print(f"System: {platform.platform()}")
    print(f"Built for: {', '.join(['cpu', *libraries.gpu_targets()])}")
    for name in sorted(name for name in os.environ if name.startswith(_VARIABLES)):
        print(f"Set: {name}={os.environ[name]}")
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        kind = card.gcnArchName if torch.version.hip else f"sm_{card.major}{card.minor}"
        print(
            f"cuda:{index}: {card.name} ({kind}), {card.multi_processor_count} compute units, "
            f"{card.total_memory >> 20} MiB"
        )


def _print_tuning(target: devices.Target) -> None:
    for name, folder in (
        ("Your tuning", database.user_folder()),
        ("Shipped tuning", database.SHIPPED),
    ):
        try:
            entries = database.read(path := folder / f"{target.name}.json")
        except files.FileError as error:
            print(f"{name}: {error}")
            continue
        kinds = Counter(
            "estimated"
            if not entry.time_us
            else "measured"
            if entry.compute_units == target.compute_units
            else "measured on other hardware"
            for entry in entries
        )
        counts = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
        print(f"{name}: {counts or 'none'} in {path}")


def _print_bystanders() -> None:
    """Until mid-2026, the HIP runtime stops loading a library at a GPU that it has no code for."""
    if not torch.version.hip or not libraries.gpu_library:
        return
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    names = [card.gcnArchName.partition(":")[0] for card in cards]
    lacking = {
        name for name in names if not any(disassembly.code_objects(libraries.gpu_library, name))
    }
    if lacking and (usable := [name for name in names if name not in lacking]):
        print(
            f"Note: this build has no code for {', '.join(sorted(lacking))}, which may keep ROCm "
            f"from loading it for {usable[0]} too. Build it on this machine, or hide the other GPU "
            "with HIP_VISIBLE_DEVICES."
        )


def _unused_gpu() -> str | None:
    """A GPU that the system has and torch cannot use would otherwise pass for a healthy CPU."""
    nodes = [("/dev/kfd", "an AMD", "ROCm"), ("/dev/nvidiactl", "an NVIDIA", "CUDA")]
    if torch.version.hip or libraries.rocm_root().exists():  # WSL2 has this node for any GPU.
        nodes.append(("/dev/dxg", "an AMD", "ROCm"))
    for node, vendor, edition in nodes:
        if os.access(node, os.F_OK) and not torch.cuda.is_available():
            return (
                f"this machine has {vendor} GPU that torch cannot use. Install torch's {edition} "
                f"build, and check that you may open {node}."
            )
    return None


def _describe(device: torch.device) -> dict[str, Any]:
    """Paths and the system's release are left out, as they may name a user or a host."""
    target = devices.target_of(device)
    return {
        "name": devices.describe(device),
        "target": target.name,
        "compute_units": target.compute_units,
        "versions": _versions(),
        **{name: os.environ[name] for name in ["HSA_OVERRIDE_GFX_VERSION"] if name in os.environ},
    }


def _run_checks(
    device: torch.device, verbose: bool, report: Report, save: Callable[[], None]
) -> None:
    for name, run in verification.checks(device):
        if verbose:
            print(f"Running {name}", flush=True)
        report.checks[name] = UNFINISHED
        save()  # A fault on a GPU may abort the process.
        try:
            with torch.inference_mode():
                fault = run()
        except RuntimeError as error:
            fault = str(error).partition("\n")[0] or repr(error)
        report.checks[name] = fault or PASSED
        if fault:
            print(f"FAILED {name}: {fault}", flush=True)


def _require_passes(report: Report) -> None:
    if not report.checks:
        raise RuntimeError("no check ran.")
    if failed := [name for name, outcome in report.checks.items() if outcome != PASSED]:
        raise RuntimeError(
            f"{len(failed)} of {len(report.checks)} checks, first {failed[0]}. "
            "Please put all this text in a bug report."
        )


def _verdict(options: argparse.Namespace, device: torch.device, report: Report) -> str:
    def save() -> None:
        """A pipe gets the report only once, at the end."""
        if options.report and (options.report.is_file() or not options.report.exists()):
            report.write(options.report)

    report.device = _describe(device)
    _print_tuning(devices.target_of(device))
    print(f"Checking {devices.describe(device)}", flush=True)
    _run_checks(device, options.verbose, report, save)
    _require_passes(report)
    if not options.device and (advice := _unused_gpu()):
        return f"the CPU passed all {len(report.checks)} checks, but {advice}"
    if options.report:
        for step in (survey.tune, survey.time):
            save()
            step(survey.problems_for(device), device, report)
        _require_passes(report)
    return PASSED


@common.command(make_parser)
def main(options: argparse.Namespace) -> int:
    device = devices.resolve(options.device)
    backend.require_kernels()
    end_overrides()
    if options.report:
        files.check_replaceable(options.report)
    _print_installation()
    _print_bystanders()
    report = Report({"versions": _versions()})
    try:
        report.verdict = _verdict(options, device, report)
    except RuntimeError as error:
        report.verdict = f"FAILED, {error}"
    finally:
        if options.report:
            report.write(options.report)
            print(f"The report is in {options.report}")
    if report.verdict == PASSED:
        print(f"Verdict: OK, all {len(report.checks)} checks passed.")
        return 0
    print(f"Verdict: {report.verdict}")
    return 1


if __name__ == "__main__":
    sys.exit(main())
