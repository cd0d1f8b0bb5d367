"""Parts of csrc/dispatch that Python cannot drive, each built into a small program."""

import subprocess

import pytest
from processes import ROOT

from build_support import compilers, libraries

pytestmark = pytest.mark.slow


def program(folder, name, *parts):
    sources = [ROOT / f"tests/dispatch/{name}.cpp"]
    sources += [libraries.CSRC / f"dispatch/{part}.cpp" for part in parts]
    command = [*compilers.host(), *libraries.LANGUAGE, "-pthread", *sources, "-o", folder / name]
    subprocess.run(command, check=True)
    return lambda *words: subprocess.check_output([folder / name, *words], text=True).split()


def test_a_forked_child_can_count_calls(tmp_path):
    assert program(tmp_path, "fork", "recording")() == ["100"]


def test_a_capture_never_makes_the_vendors_handle(tmp_path):
    run = program(tmp_path, "capture", "vendor")
    steps = ["capture:1", "call:1", "capture:1", "capture:2", "call:2", "capture:2"]
    assert run("per_stream", *steps) == ["ours", "vendor", "vendor", "ours", "vendor", "vendor"]
    assert run("per_device", *steps) == ["ours", *["vendor"] * 5]


def test_an_entry_does_not_hide_the_kernel_that_reads_a_transposed_a(tmp_path):
    """The other kernels take 100 us, and a pass that packs an operand about 10."""
    run = program(tmp_path, "layouts", "choice", "packing", "tuning_table")
    for kernel in ("plain", "transposed_b"):
        tuned, in_place = f"{kernel}:tuned", "transposed_ab:modelled"
        assert run(kernel, "105", "rows", "columns", "rows") == [tuned, in_place, tuned]
        assert run(kernel, "1", "columns", "rows") == [in_place, tuned]
        assert run(kernel, "150", "rows", "columns") == [tuned, tuned]
