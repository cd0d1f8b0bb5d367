"""Whatever a database, a recording, a report or a benchmark's JSON holds, it is either fit for use
or refused by name."""

import copy
import cProfile
import json
import math
import os
import random
import re
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest
import torch

from torch_fp8 import files
from torch_fp8.bench import report
from torch_fp8.bench.measure import Result
from torch_fp8.bench.pools import PoolProblem
from torch_fp8.devices import target_of
from torch_fp8.tuning import database, recording, workloads
from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import ATTENTION, POOL, Config, Problem
from torch_fp8.verification.report import PASSED, Report, read_tuning

# It has every field that a file may leave out, apart from `listed`.
PROBLEM = Problem(2, 64, 32, out="e4m3fn", row_major_b=True, gated=True, out_scaling="mx")
CONFIG = Config("tiled_96x64x512")


def problems(count):
    return [PROBLEM._replace(m=2 + i) for i in range(count)]


def entries(count):
    units = target_of("cpu").compute_units
    vendor_us = None if CONFIG == ATTENTION else 3.0
    return [database.Entry(p, units, CONFIG, 2.0, "v", vendor_us) for p in problems(count)]


def write_database(path, count):
    database.update(path.parent, path.stem, entries(count))


def write_recording(path, count):
    recording._add(path, Counter(problems(count)))


def write_report(path, count):
    Report({"target": "gfx942"}, PASSED, {"one": PASSED}, entries=entries(count)).write(path)


def write_results(path, count):
    results = [Result(p, CONFIG, "default", 0.5, 2.0, {}, 100) for p in problems(count)]
    report.write_json(path, results, "a machine")


def write_list(path, count):
    path.write_text("M,N,K\n" + "".join(f"{p.m},{p.n},{p.k}\n" for p in problems(count)))


def problems_of(found):
    """Entries can be merged, written again and read back."""
    assert [database.decode(json.loads(json.dumps(database.encode(e)))) for e in found] == found
    return [entry.problem for _, entry in sorted(database.fastest(found).items())]


def use_database(path):
    return problems_of(database.read(path))


def use_workload(path):
    return workloads.costliest_first(workloads.read(str(path), PROBLEM))


def use_report(path):
    return problems_of(read_tuning(path)[1])


def use_results(path):
    """A time that is not positive would hide a regression, or invent one."""
    times = report.read_times(path)[1]
    assert all(0 < time_us < math.inf for time_us in times.values())
    return list(times)


# How each is written and used, and its limit in MiB.
JSON_FORMATS = {
    "database": (write_database, use_database, 256),
    "recording": (write_recording, use_workload, 64),
    "report": (write_report, use_report, 256),
    "results": (write_results, use_results, 64),
}
FORMATS = {**JSON_FORMATS, "list": (write_list, use_workload, 64)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / f"{target_of('cpu').name}.json"


ABSENT = object()
VALUES = [ABSENT, None, True, 0, 1, -1, 1.0, 2.5, 2**31, 10**400, math.nan, math.inf]
VALUES += ["", "1", "\ud800", [], [[]], {}, {"problem": {}}]


def with_one_value_changed(document):
    keys = range(len(document)) if isinstance(document, list) else document
    for key in keys:
        inner = document[key]
        deeper = with_one_value_changed(inner) if isinstance(inner, list | dict) else []
        for value in [*VALUES, *deeper]:
            changed = copy.copy(document)
            if value is ABSENT:
                del changed[key]
            else:
                changed[key] = value
            yield changed


def damaged_copies(content):
    for document in [*VALUES[1:], *with_one_value_changed(json.loads(content))]:
        yield json.dumps(document).encode()
    yield b'{"version":' * 100_000
    draw = random.Random(0)
    for _ in range(200):
        start = draw.randrange(len(content))
        end = start + draw.choice([0, 1, 1, 8, len(content)])
        piece = draw.choice(
            [b"", draw.randbytes(1), b"9", b"-", content[draw.randrange(start + 1) : end]]
        )
        yield content[:start] + piece + content[end:]


PAGED = Problem(2, 64, 32, "bf16", heads=4, kv_heads=2, queries=3, page_size=8, causal=True)
POOLED = PoolProblem("avg", (2, 4, 6), "e4m3fn", "bf16", 3, 2, 1)


@pytest.mark.parametrize(
    ("name", "problem", "config"),
    [
        *((name, PROBLEM, CONFIG) for name in JSON_FORMATS),
        *((name, PAGED, ATTENTION) for name in ("database", "recording")),
        ("results", POOLED, POOL),
    ],
    ids=lambda value: value if isinstance(value, str) else getattr(value, "kernel", ""),
)
def test_any_damage_is_refused_by_name_or_harmless(path, name, problem, config, monkeypatch):
    monkeypatch.setitem(globals(), "problems", lambda _: [problem])
    monkeypatch.setitem(globals(), "CONFIG", config)
    write, use, _ = FORMATS[name]
    write(path, 1)
    outcomes = Counter()
    for content in damaged_copies(path.read_bytes()):
        path.write_bytes(content)
        try:
            found = use(path)
        except ValueError as error:
            assert str(error).count(str(path)) == 1, content
            outcomes["refused"] += 1
        else:
            assert all(p == p.check() and re.match(r"\d+x\d+x", str(p)) for p in found), content
            outcomes["used"] += 1
    assert outcomes["refused"] > outcomes["used"] > 0


@pytest.mark.filterwarnings("ignore:torch_fp8.*(Calls run without it|Calls pass over)")
def test_no_database_stops_the_import_or_changes_a_result(path, tuning_folder, monkeypatch):
    monkeypatch.setattr(database, "SHIPPED", tuning_folder)
    write_database(path, 1)
    operands = Operands.exact(PROBLEM, torch.device("cpu"))
    expected = operands.expected()
    for document in with_one_value_changed(json.loads(path.read_text())):
        path.write_text(json.dumps(document))
        database.activate(path.parent)
        assert torch.equal(operands.run_poisoned(), expected), document


@pytest.mark.parametrize("value", ["{}", '""'])
def test_a_database_whose_entries_are_no_list_is_not_overwritten(path, value):
    path.write_text(text := f'{{"version": 1, "target": "{path.stem}", "entries": {value}}}')
    with pytest.raises(files.FileError, match="entries are not a list"):
        write_database(path, 1)
    assert path.read_text() == text


@pytest.mark.parametrize("name", ["recording", "report", "results", "list"])
def test_a_pipe_is_read_as_a_file_is(path, name):
    """As in `torch_fp8-tune <(zcat calls.json.gz)`."""
    write, use, _ = FORMATS[name]
    write(path, 2)
    reader, writer = os.pipe()
    with os.fdopen(reader):
        with os.fdopen(writer, "wb") as pipe:
            pipe.write(path.read_bytes())
        assert sorted(use(Path(f"/dev/fd/{reader}"))) == problems(2)


def cost_of(action):
    """The calls that it makes and the most memory that it holds, which no other load changes."""
    tracemalloc.start()
    try:
        with cProfile.Profile() as profile:
            action()
        return sum(each.callcount for each in profile.getstats()), tracemalloc.get_traced_memory()[
            1
        ]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", FORMATS)
def test_work_and_memory_grow_in_step_with_the_file(path, name):
    write, use, _ = FORMATS[name]

    def round_trip(count):
        write(path, count)
        assert use(path)

    round_trip(1)  # Imports would swell the smaller cost.
    small, large = (cost_of(lambda count=count: round_trip(count)) for count in (30, 300))
    assert large[0] < 12 * small[0] and large[1] < 15 * small[1]


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_past_the_limit_is_refused_unread(path, name):
    write, use, mebibytes = FORMATS[name]
    write(path, 1)
    os.truncate(path, (mebibytes << 20) + 1)

    def refuse():
        with pytest.raises(ValueError, match=f"larger than {mebibytes} MiB"):
            use(path)

    assert cost_of(refuse)[1] < 1 << 20


def test_an_endless_stream_is_refused_at_the_limit(monkeypatch):
    monkeypatch.setattr(workloads, "MAX_FILE_BYTES", 1 << 20)
    with pytest.raises(ValueError, match="larger than 1 MiB"):
        use_workload("/dev/zero")


@pytest.mark.parametrize("write", [write_database, write_recording])
def test_a_file_never_grows_past_what_can_be_read(path, monkeypatch, write):
    write(path, 1)
    monkeypatch.setattr(files, "MAX_FILE_BYTES", len(content := path.read_bytes()))
    with pytest.raises(files.FileError, match="would be larger than"):
        write(path, 2)
    assert path.read_bytes() == content
