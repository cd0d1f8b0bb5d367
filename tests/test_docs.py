"""The manual's examples run, and its links and signatures are true."""

import inspect
import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
import transformers
from models import tiny
from processes import ROOT
from test_file_readers import write_recording, write_report

import torch_fp8
from torch_fp8.cli import bench, check, kernels, tune
from torch_fp8.tuning import database

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = {"bench": bench, "check": check, "kernels": kernels, "tune": tune}


def blocks(language, pages=PAGES):
    found = (re.findall(r"^```(\w*)\n(.*?)^```", p.read_text(), re.DOTALL | re.M) for p in pages)
    return [text for each in found for kind, text in each if kind == language]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks("python", [p])], ids=lambda p: p.name)
def test_snippets_run(page):
    for snippet in blocks("python", [page]):
        names = {}
        exec(snippet, names)
        assert names["y"].isfinite().all()


def test_snippets_that_name_a_model_run():
    """A folder of that name takes the place of the download."""
    tiny("llama").save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    (snippet,) = blocks("py")
    exec(snippet, names := {})
    assert any(isinstance(p, torch_fp8.ScaledTensor) for p in names["model"].parameters())
    assert names["model"](torch.tensor([[1, 2]])).logits.isfinite().all()


def test_the_example_of_a_database_opens():
    (text,) = blocks("json")
    (path := Path("sm_90.json")).write_text(text)
    assert [entry.time_us for entry in database.read(path)] == [7.5]


def test_the_training_example_with_experts(monkeypatch, capsys):
    sizes = ["--steps=2", "--batch=1", "--width=64", "--layers=1"]
    monkeypatch.setattr("sys.argv", ["train_gpt.py", "--experts=4", "--scaling=row", *sizes])
    runpy.run_path(str(ROOT / "examples/train_gpt.py"), run_name="__main__")
    wide, narrow = map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out))
    assert abs(narrow / wide - 1) < 0.01


def command_lines(name):
    lines = re.findall(rf"^torch_fp8-{name}\b(.*)", "".join(blocks("")), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.parametrize("arguments", command_lines("tune"), ids=" ".join)
def test_the_tuners_examples_find_their_problems(arguments, capsys):
    transformers.Qwen3Config(num_hidden_layers=1).save_pretrained("Qwen/Qwen3-8B")
    Path("shapes.csv").write_text("M,N,K\n16,256,256\n")
    write_recording(Path("calls.json"), 1)
    write_report(Path("card.json"), 1)
    assert tune.main(arguments + ["--list"] * ("--merge" not in arguments)) == 0
    assert re.match(r"\d+x\d+x\d+ |Merged 1 ", capsys.readouterr().out)


@pytest.mark.parametrize("arguments", command_lines("bench"), ids=" ".join)
def test_the_profilers_examples_run_on_smaller_shapes(arguments, capsys):
    quick = [word.replace("4096", "256") for word in arguments]
    quick += ["--rotate=1", "--iterations=1", "--warmup=0", "--no-peers", "--tolerance=1e9"]
    named = quick[: arguments.index("--kernel")] if "--kernel" in arguments else quick
    assert bench.main([*named, *quick[len(arguments) :], "--json=old.json"]) == 0
    assert bench.main([*quick, "--compare=old.json"]) == 0
    assert "earlier, us" in capsys.readouterr().out


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_described(name):
    flags = set(re.findall(r"--[a-z-]+", COMMANDS[name].make_parser().format_help()))
    assert flags - set(re.findall(r"--[a-z-]+", "".join(map(Path.read_text, PAGES)))) <= {"--help"}


def test_the_operators_signatures_are_the_codes():
    text = "".join(blocks("", [ROOT / "docs/operators.md"]))
    described = re.findall(r"^(\w+)\((.*?)\)", text, re.DOTALL | re.MULTILINE)
    assert described
    for name, parameters in described:
        functions = eval(f"(lambda {parameters}: None)"), getattr(torch_fp8, name)
        written, real = (inspect.signature(each).parameters.values() for each in functions)
        assert [(p.name, p.default) for p in written] == [(p.name, p.default) for p in real]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
