"""torch_fp8-check: says whether this installation works, in text that suits a bug report."""

import argparse
import os
import platform
import sys
from collections import Counter

import torch

from torch_fp8 import backend, devices, libraries, verification
from torch_fp8.cli import common
from torch_fp8.tuning import database
from torch_fp8.tuning.files import FileError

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
    return parser


def _print_installation() -> None:
    runtime = (
        f"ROCm {torch.version.hip}"
        if torch.version.hip
        else f"CUDA {torch.version.cuda}"
        if torch.version.cuda
        else "no GPU runtime"
    )
    print(f"Versions: {devices.versions()} ({runtime}), Python {platform.python_version()}")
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
        except FileError as error:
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


def _unused_gpu() -> str | None:
    """A GPU that the system has and torch cannot use would otherwise pass for a healthy CPU."""
    for node, vendor, edition in (
        ("/dev/kfd", "an AMD", "ROCm"),
        ("/dev/nvidiactl", "an NVIDIA", "CUDA"),
    ):
        if os.access(node, os.F_OK) and not torch.cuda.is_available():
            return (
                f"this machine has {vendor} GPU that torch cannot use. Install torch's {edition} "
                f"build, and check that you may open {node}."
            )
    return None


def _run_checks(device: torch.device, verbose: bool) -> tuple[int, list[str]]:
    count, faults = 0, []
    for name, run in verification.checks(device):
        if verbose:
            print(f"Running {name}", flush=True)
        count += 1
        try:
            fault = run()
        except RuntimeError as error:
            fault = str(error).partition("\n")[0]
        if fault:
            faults.append(name)
            print(f"FAILED {name}: {fault}", flush=True)
    return count, faults


@common.command(make_parser)
def main(options: argparse.Namespace) -> int:
    device = devices.resolve(options.device)
    backend.require_kernels()
    _print_installation()
    try:
        _print_tuning(devices.target_of(device))
        print(f"Checking {devices.describe(device)}", flush=True)
        with torch.inference_mode():
            count, faults = _run_checks(device, options.verbose)
    except RuntimeError as error:
        print(f"Verdict: FAILED. {error}")
        return 1
    if faults:
        print(
            f"Verdict: FAILED, {len(faults)} of {count} checks. "
            "Please put all this text in a bug report."
        )
    elif not options.device and (advice := _unused_gpu()):
        print(f"Verdict: the CPU passed all {count} checks, but {advice}")
    else:
        print(f"Verdict: OK, all {count} checks passed.")
        return 0
    return 1


if __name__ == "__main__":
    sys.exit(main())
