import pytest
import torch

from torch_fp8 import ops, reference
from torch_fp8.cli import check
from torch_fp8.devices import target_of


def test_a_sound_device_passes(real_device, capsys):
    assert check.main(["--device", str(real_device), "--verbose"]) == 0
    printed = capsys.readouterr().out
    assert all(f"Running {kernel.name}\n" in printed for kernel in target_of(real_device).kernels)
    assert torch.__version__ in printed and printed.splitlines()[-1].startswith("Verdict: OK")


@pytest.mark.simulated
def test_it_reaches_every_kernel_of_an_amd_card(capsys):
    from conftest import serve_cpu_tensors_with

    serve_cpu_tensors_with("gfx1201")
    assert check.main(["--device", "cpu"]) == 0, capsys.readouterr().out


def test_a_wrong_kernel_is_named(monkeypatch, capsys):
    monkeypatch.setattr(ops, "cast", lambda *arguments: reference.cast(*arguments) * 2)
    assert check.main(["--device", "cpu"]) == 1
    printed = capsys.readouterr().out
    assert (
        "FAILED quantize and cast, bf16 and e4m3fn" in printed
        and "Verdict: FAILED, 12 of" in printed
    )
