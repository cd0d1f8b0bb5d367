"""The commands' files: links, modes, full disks, journals and folders that hold other things."""

import json
import os
import resource
import stat
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import optuna
import pytest
from test_tuner import run

import torch_fp8
from torch_fp8 import files
from torch_fp8.bench import report
from torch_fp8.bench.measure import Result
from torch_fp8.cli import bench
from torch_fp8.tuning import database, recording, studies
from torch_fp8.tuning.problem import Config, Problem


def problems(count):
    return [Problem(m, 8, 16) for m in range(1, count + 1)]


def results(count):
    return [Result(p, Config("k"), "default", 0.5, 2.0, {}, 100) for p in problems(count)]


def write_database(path, count):
    entries = [database.Entry(p, 1, Config("k"), 2.0) for p in problems(count)]
    database.update(path.parent, path.stem, entries)


def write_recording(path, count):
    recording._add(path, Counter(problems(count)))


WRITERS = {
    "gfx942.json": write_database,
    "calls.json": write_recording,
    "results.json": lambda path, count: report.write_json(path, results(count), "a machine"),
    "plot.svg": lambda path, count: report.plot(path, results(count), "a machine"),
}


@contextmanager
def room_for(size):
    """Writes fail part of the way through a file, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("name", WRITERS)
def test_a_full_disk_leaves_the_old_file_whole(tmp_path, name):
    WRITERS[name](path := tmp_path / name, 1)
    old, names = path.read_bytes(), set(tmp_path.iterdir())
    with pytest.raises(files.FileError, match=f"cannot write {path}"), room_for(100):
        WRITERS[name](path, 2)
    assert path.read_bytes() == old and set(tmp_path.iterdir()) == names


@pytest.mark.parametrize("name", WRITERS)
def test_a_link_stays_a_link_and_its_file_keeps_its_mode_and_group(tmp_path, name):
    (tmp_path / "team").mkdir()
    (link := tmp_path / name).symlink_to("team/shared")
    WRITERS[name](link, 1)
    (shared := tmp_path / "team/shared").chmod(0o664)
    os.chown(shared, -1, 1234 if os.geteuid() == 0 else max([os.getegid(), *os.getgroups()]))
    old = shared.stat()
    WRITERS[name](link, 3)
    new = shared.stat()
    assert link.is_symlink() and new.st_size > old.st_size
    assert (stat.S_IMODE(new.st_mode), new.st_gid) == (0o664, old.st_gid)


def test_a_read_only_file_is_not_replaced(tmp_path, capsys):
    write_database(path := tmp_path / "gfx942.json", 1)
    path.chmod(0o444)
    with pytest.raises(files.FileError, match="read-only"):
        write_database(path, 2)
    with pytest.raises(SystemExit):
        bench.main(["2x8x16", "--device=cpu", f"--json={path}"])
    out, err = capsys.readouterr()
    assert "read-only" in err and not out  # It has measured nothing.
    assert len(database.read(path)) == 1


def test_a_pipe_is_written_directly(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        report.write_json(path, results(2), "a machine")
        assert len(json.load(pipe)["results"]) == 2 and path.is_fifo()


def test_a_log_behind_standard_output_keeps_its_lines(capfd):
    os.write(1, b"before\n")
    with files.replacing(Path("/dev/stdout")) as file:
        file.write(b"results\n")
    os.write(1, b"after\n")
    assert capfd.readouterr().out == "before\nresults\nafter\n"


def test_the_draft_of_a_killed_writer_is_removed(tmp_path):
    with files.replacing(path := tmp_path / "gfx942.json"):
        (draft,) = tmp_path.iterdir()
    path.rename(draft)
    write_database(path, 1)
    assert not draft.exists()


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    write_database(tmp_path / "theirs/gfx942.json", 2)
    run(capsys, "--merge=~/theirs", "--db=~/mine")
    assert len(database.read(tmp_path / "mine/gfx942.json")) == 2
    (tmp_path / "shapes").write_text("2x8x16")
    quick = ["~/shapes", "--device=cpu", "--rotate=1", "--iterations=1", "--no-peers"]
    assert bench.main([*quick, "--json=~/old.json"]) == 0
    assert bench.main([*quick, "--compare=~/old.json", "--tolerance=1e9"]) == 0
    studies.connect("~/journal")
    assert (tmp_path / "journal").exists() and not list(here.iterdir())


def test_other_files_may_share_the_database_folder(tuning_folder, tmp_path, capsys):
    write_database(path := tuning_folder / "gfx942.json", 2)
    with torch_fp8.record(tuning_folder / "calls.json"):
        WRITERS["results.json"](tuning_folder / "results.json", 1)
    assert run(capsys, "--show").count("gfx942") == 2
    run(capsys, "--merge", tuning_folder, "--db", tmp_path / "copy")
    assert [each.name for each in (tmp_path / "copy").glob("*.json")] == [path.name]

    path.write_text(path.read_text()[:-5])
    with pytest.raises(SystemExit):
        run(capsys, "--show")
    assert f"cannot read {path}" in capsys.readouterr().err


def add_study(storage, name):
    optuna.create_study(storage=storage, study_name=name)
    return optuna.get_all_study_names(storage)


@pytest.mark.parametrize("kept", [3, 30])
def test_a_journal_that_was_cut_short_is_repaired(tmp_path, kept):
    running = studies.connect(str(path := tmp_path / "journal"))
    add_study(running, "first")
    half = path.read_bytes()[:kept]
    path.write_bytes(path.read_bytes() + half)
    assert add_study(studies.connect(str(path)), "second") == ["first", "second"]
    path.write_bytes(path.read_bytes() + half)  # Another host's disk fills while this one runs.
    assert add_study(running, "third") == ["first", "second", "third"]
    path.write_bytes(half)
    assert add_study(studies.connect(str(path)), "only") == ["only"]


def test_what_follows_damage_in_a_journal_is_set_aside(tmp_path, caplog):
    add_study(studies.connect(str(path := tmp_path / "journal")), "first")
    line = path.read_bytes()
    path.write_bytes(line + (rest := line[:30] + line + line))
    assert add_study(studies.connect(str(path)), "second") == ["first", "second"]
    assert (tmp_path / "journal.damaged").read_bytes() == rest and "line 2" in caplog.text


@pytest.mark.parametrize("text", ["my notes", "M,N,K\n", '{"version": 1}\n', "SQLite format 3\0"])
def test_another_file_is_not_taken_for_a_journal(tmp_path, text):
    (path := tmp_path / "mine").write_text(text)
    with pytest.raises(ValueError, match=f"{path}: it is not an optuna journal"):
        studies.connect(str(path))
    assert path.read_text() == text and list(tmp_path.iterdir()) == [path]
