"""The tuning files, and how dispatch reads them."""

import functools
import json
import shutil
import statistics
import threading
import time
from importlib import metadata
from pathlib import Path

import growth
import pytest
import torch
from oracle import assert_equal

from torch_fp8 import explain
from torch_fp8.devices import target_of
from torch_fp8.files import FileError
from torch_fp8.tuning import database, estimate
from torch_fp8.tuning.database import Entry
from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import Config, Problem

PROBLEM = Problem(48, 64, 256)
FIRST, SECOND = Config("tiled_96x64x512"), Config("tiled_192x192x1024")


def cpu():
    return target_of("cpu")


def entry(config=FIRST, time_us=5.0, units=None, **sizes):
    return Entry(PROBLEM._replace(**sizes), units or cpu().compute_units, config, time_us)


def store(folder, *entries):
    path = database.update(folder, cpu().name, entries)
    database.activate()
    return path


def choice(problem=PROBLEM):
    """What dispatch chooses, which must give the right result."""
    operands = Operands.make(problem, torch.device("cpu"), "integers")
    assert_equal(operands.run_poisoned(), operands.expected().double())
    explanation = explain(operands.a, operands.b, operands.scale_a, operands.scale_b)
    return explanation.source, explanation.config


def test_the_order_of_sources(tuning_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(database, "SHIPPED", tmp_path / "shipped")
    database.activate()
    assert choice()[0] == "default"
    store(database.SHIPPED, entry(SECOND, None))
    assert choice() == ("estimated", SECOND)
    store(tuning_folder, entry(FIRST, m=40), entry(SECOND, m=90))
    assert choice() == ("nearest", FIRST)
    store(database.SHIPPED, entry(SECOND, 1.0))
    assert choice() == ("measured", SECOND)
    store(tuning_folder, entry(FIRST, 9.0))
    assert choice() == ("measured", FIRST)


def test_an_entry_is_for_its_own_kind_of_problem(tuning_folder):
    store(tuning_folder, entry(scaling="block"), entry(out="fp32"), entry(n=65), entry(a="bf16"))
    assert choice()[0] == "default"


def test_a_neighbour_that_would_be_far_slower_is_passed_over(tuning_folder):
    skinny = [Config(k.name) for k in cpu().kernels if k.name.startswith("skinny")]
    store(tuning_folder, entry(skinny[-1], m=2, n=512))  # The best there on every kind of CPU.
    assert choice(PROBLEM._replace(m=3, n=512))[0] == "nearest"
    assert choice(PROBLEM._replace(m=2000, n=512))[0] == "default"


def test_an_entry_does_not_make_a_transposed_a_be_packed(gpu, tuning_folder):
    """test_dispatch.py has the same on a mock card."""
    if (target := target_of(gpu)).name != "sm_90":
        pytest.skip("only sm_90 reads a transposed a in place")
    a, b = torch.zeros(2, 4096, 4096, dtype=torch.bfloat16, device=gpu)
    usual = explain(a, b)
    database.update(
        tuning_folder, "sm_90", [Entry(usual.problem, target.compute_units, usual.config, 1.0)]
    )
    database.activate()
    tuned, transposed = explain(a, b), explain(a.t(), b)
    assert (tuned.source, tuned.config) == ("measured", usual.config)
    assert transposed.kernel.startswith("hopper_transposed_ab") and not transposed.copies


def test_another_cards_entry_and_an_unknown_kernel(tuning_folder):
    gone = [entry(Config("retired_kernel"), m=m) for m in (48, 49)]
    with pytest.warns(UserWarning, match=f"{tuning_folder}.*lacks: retired_kernel") as warnings:
        store(tuning_folder, *gone, entry(FIRST._replace(split_k=7), m=47))
    assert len(warnings) == 1 and choice()[0] == "default"
    with pytest.warns(UserWarning, match="retired_kernel"):
        store(tuning_folder, entry(units=999))
    assert choice() == ("nearest", FIRST)


def test_duplicates_give_the_faster_and_loading_writes_nothing(tuning_folder):
    path = store(tuning_folder, entry(SECOND, 7.0))
    document = json.loads(path.read_text())
    slower = document["entries"][0]
    document["entries"] = [slower, {**slower, "config": FIRST._asdict(), "time_us": 5}, slower]
    shutil.rmtree(tuning_folder)
    tuning_folder.mkdir()
    path.write_text(json.dumps(document))
    database.activate()
    assert choice() == ("measured", FIRST)
    assert list(tuning_folder.iterdir()) == [path] and json.loads(path.read_text()) == document


def test_files_are_sorted_with_an_entry_on_each_line(tuning_folder):
    path = store(tuning_folder, entry(m=9, n=8), entry(m=100), entry(m=20))
    assert [(e.problem.n, e.problem.m) for e in database.read(path)] == [
        (8, 9),
        (64, 20),
        (64, 100),
    ]
    assert len(path.read_text().splitlines()) == 5


def test_a_new_measurement_replaces_an_old_one_but_an_estimate_does_not(tuning_folder):
    path = store(tuning_folder, entry(FIRST, 1.0))
    store(tuning_folder, entry(SECOND, 2.0))
    store(tuning_folder, entry(FIRST, None))
    assert database.read(path) == [entry(SECOND, 2.0)]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("]}", "", "Expecting"),
        ('"version": 1', '"version": 2', "format version 2"),
        ('"m": 48', '"m": "48"', "in entry 1, m is '48'"),
        ('"m": 48', '"m": 99999999999', "in entry 1, m is 99999999999"),
        ('"origin": "measured", ', "", "'origin' is missing"),
        ("5.0", "NaN", "time_us is nan"),
        ('"row"', '"rows"', "scaling is 'rows'"),
    ],
)
def test_a_damaged_file_warns_once_and_is_never_overwritten(tuning_folder, old, new, reason):
    path = store(tuning_folder, entry())
    path.write_text(damaged := path.read_text().replace(old, new))
    with pytest.warns(UserWarning, match=f"{path}.*{reason}") as warnings:
        database.activate()
    assert len(warnings) == 1 and choice()[0] == "default"
    with pytest.raises(FileError, match=reason):
        database.update(tuning_folder, cpu().name, [entry(m=1)])
    assert path.read_text() == damaged


def test_concurrent_writers_lose_nothing(tuning_folder):
    def write(n):
        for m in range(1, 11):
            database.update(tuning_folder, "gfx942", [entry(m=m, n=n, units=304)])

    writers = [threading.Thread(target=write, args=(n,)) for n in range(1, 5)]
    for action in (threading.Thread.start, threading.Thread.join):
        for writer in writers:
            action(writer)
    assert len(database.read(tuning_folder / "gfx942.json")) == 40


def test_a_large_database_loads_quickly_and_costs_nothing_in_a_call(tuning_folder):
    # With system time, as loading and parsing both pay for fresh pages.
    seconds = functools.partial(growth.seconds, clock=time.process_time)

    def call_cost():
        """A busy neighbour can halve a core's speed for a while, so a floor is timed beside."""
        return seconds(operands.run, 20_000) / seconds(operands.out.zero_, 500_000)

    operands = Operands.make(Problem(1, 8, 16), torch.device("cpu"))
    before = statistics.median(call_cost() for _ in range(3))
    units = cpu().compute_units
    entries = [entry(units=units, m=m, n=n) for m in range(1, 1001) for n in range(1, 101)]
    path = database.update(tuning_folder, cpu().name, entries)
    # Parsing the JSON is the floor, and takes about half a second.
    assert any(
        seconds(database.activate) < 3 * seconds(lambda: json.loads(path.read_bytes()))
        for _ in range(5)
    )
    assert choice() == ("measured", FIRST)
    assert any(call_cost() < 2 * before for _ in range(3))


def test_version_1_still_opens():
    measured, estimated = database.read(Path(__file__).parent / "data/version_1/sm_90.json")
    assert measured == Entry(
        Problem(16, 64, 256), 132, Config("some_kernel", 2, 4, "b"), 3.5, "an example"
    )
    assert estimated == Entry(
        Problem(8, 64, 256, "bf16", "int8", "fp32", "block", True, 1, 4),
        132,
        Config("other_kernel"),
        None,
    )


def test_shipped_files_say_how_they_were_made():
    files = {path.stem: database.read(path) for path in database.SHIPPED.glob("*.json")}
    assert files["sm_90"]
    for target, entries in files.items():
        if target.startswith("gfx"):  # Times can come only from a report that a ROCm torch made.
            assert all(each.time_us is None or "rocm" in each.versions for each in entries)
        else:
            assert all(each.time_us for each in entries)


def test_an_estimate_names_the_compiler_of_the_kernels():
    own = metadata.version("torch_fp8")
    libraries = b"\0clang version 9.1.7 (https://example.org/llvm 966d)\0"
    kernels = b"\0Linker: AMD LLD 23.0.0\0AMD clang version 22.0.0git (roc-7.1.0)\0"
    for objects, compiler in [
        ([libraries + kernels, libraries], "AMD clang 22.0.0"),
        ([libraries], "clang 9.1.7"),
        ([b""], "an unknown compiler"),
    ]:
        assert estimate.made_with(objects) == f"torch_fp8 {own}, {compiler}, no ROCm runtime used"
