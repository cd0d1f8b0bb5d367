"""Holds the compiled AMD kernels to the measures in docs/performance.md. None is a timing."""

import functools
import json
import re

import pytest
from test_amd_build import BUILT, compiled

from torch_fp8 import devices, libraries
from torch_fp8.cli import kernels
from torch_fp8.machine_code import measures
from torch_fp8.machine_code.chips import chip_of
from torch_fp8.tuning import database

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not BUILT, reason="no AMD GPU target was built")]

# The least share of cycles in which the matrix unit works.
BUSY = {
    "gfx942": {"row": 0.95, "block": 0.85},
    "gfx950": {"row": 0.95, "block": 0.80},
    "gfx1100": {"row": 0.88, "block": 0.80},
    "gfx1201": {"row": 0.95, "block": 0.87},
}
# Tiles that are picked where they fill the last wave much better, though they miss a target.
MOST_LDS_LOAD = {
    ("gfx942", "tiled_256x128"): 0.69,
    ("gfx942", "tiled_128x128"): 0.75,
    ("gfx950", "tiled_256x256"): 0.63,
    ("gfx950", "tiled_128x128"): 1,
}
LEAST_BUSY = {("gfx950", "tiled_128x128"): 0.72}


@functools.cache
def table(target):
    return {kernel.name: kernel for kernel in devices.absent_amd_target(target).kernels}


@functools.cache
def measured(target, name):
    code = compiled(target)[name]
    return measures.measure(
        code.program, table(target)[name], code.resident_blocks, chip_of(target)
    )


def shipped_picks(target, wanted):
    entries = database.read(database.SHIPPED / f"{target}.json")
    picks = {
        (e.problem.scaling, e.config.kernel)
        for e in entries
        if e.problem.b.startswith("e4m3") and wanted(e.problem)
    }
    assert {scaling for scaling, _ in picks} == {"row", "block"}
    return sorted(picks)


def assert_lean(found, name):
    assert found.instructions_per_output <= 8 and found.waiting_stores == 0, name
    assert found.lds_conflict_cycles == 0, name


@pytest.mark.parametrize("target", [target for target in BUILT if target in BUSY])
def test_the_picks_for_large_shapes(target):
    for scaling, name in shipped_picks(target, lambda p: min(p.m, p.n) >= 4096):
        found, tile = measured(target, name), (target, "x".join(name.split("x")[:2]))
        assert found.busy >= LEAST_BUSY.get(tile, BUSY[target][scaling]), name
        assert found.lds_load <= MOST_LDS_LOAD.get(tile, 0.5), name
        assert_lean(found, name)


@pytest.mark.parametrize("target", [target for target in BUILT if target == "gfx950"])
def test_the_ping_pong_loop_with_mx_scales(target):
    (name,) = (name for name in table(target) if "alternating" in name and name.endswith("_mx"))
    found = measured(target, name)
    assert found.busy >= 0.9 and found.lds_load <= 0.5
    assert_lean(found, name)


@pytest.mark.parametrize("target", [target for target in BUILT if target == "gfx950"])
@pytest.mark.parametrize(("a", "least"), [("e4m3fn", 0.86), ("e2m1", 0.66)])
def test_the_large_tiles_on_the_fp4_instruction(target, a, least):
    name = f"tiled_256x256x128_w8_mfma16_{a}_e2m1_mx"
    assert measured(target, name).busy >= least
    assert_lean(measured(target, name), name)


# For MX on both operands, MX on the weight alone, and 1x128 on both, with the best tile of each.
FINER_SCALES = ("mxbf16_mxbf16_outer", "_bf16_mxbf16_outer", "_1x128")
FINER_BUSY = {
    "gfx908": (0.72, 0.73, 0.51),
    "gfx90a": (0.68, 0.79, 0.77),
    "gfx942": (0.62, 0.74, 0.75),
    "gfx950": (None, 0.74, 0.64),
    "gfx1100": (0.70, 0.80, 0.73),
    "gfx1201": (0.73, 0.81, 0.62),
}


@pytest.mark.parametrize("target", [target for target in BUILT if target in FINER_BUSY])
def test_the_kernels_for_finer_scales(target):
    for ending, least in zip(FINER_SCALES, FINER_BUSY[target], strict=True):
        names = [n for n in table(target) if n.startswith("tiled") and n.endswith(ending)]
        assert bool(names) == bool(least), ending
        if least:
            assert max(measured(target, name).busy for name in names) >= least, ending


CONV_BUSY = {
    "gfx908": 0.52,
    "gfx90a": 0.79,
    "gfx942": 0.81,
    "gfx950": 0.65,
    "gfx1100": 0.79,
    "gfx1201": 0.79,
}


@pytest.mark.parametrize("target", [target for target in BUILT if target in CONV_BUSY])
def test_the_kernels_for_convolutions(target):
    names = [name for name in table(target) if name.startswith("im2col") and "any" not in name]
    assert max(measured(target, name).busy for name in names) >= CONV_BUSY[target]


@pytest.mark.parametrize("target", BUILT)
def test_small_m_starts_loading_after_one_scalar_trip(target):
    """Kernels that choose types at run time take up to four, and widened MX and FP4 ones two."""
    names = [name for name in table(target) if name.startswith("skinny")]
    assert names
    for name in names:
        found = measured(target, name)
        most = 4 if "any" in name or "4bit" in name else 2 if re.search("mxbf16|e2m1", name) else 1
        assert found.scalar_trips <= most and found.vector_trips == 0, name


def test_the_json_report(capsys, monkeypatch):
    target = devices.absent_amd_target(BUILT[0])
    few = devices.Target(target.name, 1, target.native_type, target.kernels[:2])
    code, _ = compiled(target.name), table(target.name)
    monkeypatch.setattr(devices, "absent_amd_target", lambda _: few)
    monkeypatch.setattr(kernels.disassembly, "read", lambda *_: code)
    assert kernels.main([target.name, "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    library = libraries.path_of("amd").read_bytes()
    for row, kernel in zip(rows, few.kernels, strict=True):
        assert (row["name"], row["lds_bytes"]) == (kernel.name, kernel.shared_bytes)
        assert f"{row['symbol']}.kd".encode() in library
        assert row.items() >= vars(measured(target.name, kernel.name)).items()
