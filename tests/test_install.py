"""Installs into fresh environments, outside the checkout. Each borrows only this one's packages."""

import os
import subprocess
import sys
import sysconfig
import tarfile
import venv
from pathlib import Path

import pytest
from processes import ROOT

import torch_fp8

pytestmark = pytest.mark.slow

MAIN_JOB = """
import pathlib, sys, torch, torch_fp8
from torch_fp8.tuning import database
assert pathlib.Path(torch_fp8.__file__).is_relative_to(sys.prefix)
assert all(database.read(database.SHIPPED / f"{target}.json") for target in ("gfx942", "sm_90"))
layer = torch.nn.Linear(16, 8, bias=False)
torch.nn.init.ones_(layer.weight)
print(round(torch_fp8.convert(layer)(torch.ones(1, 16))[0, 0].item()))"""


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["TORCH_FP8_ARCHS"] = "cpu"
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install_and_use(folder, *arguments):
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    lent = [path for path in sys.path if path.endswith("-packages")]
    (packages / "lent.pth").write_text("\n".join(lent))
    python = folder / "bin/python"
    run(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", *arguments, cwd=folder)
    assert run(python, "-c", MAIN_JOB, cwd=folder) == "16\n"
    script = "import sys, torch; print('torch_fp8' in sys.modules)"
    assert run(python, "-c", script, cwd=folder) == "False\n"
    switch = "TORCH_FP8_OVERRIDE_SCALED_MM=1"
    assert run("env", switch, python, "-c", script, cwd=folder) == "True\n"
    assert "Verdict: OK" in run(folder / "bin/torch_fp8-check", "--device", "cpu", cwd=folder)


@pytest.fixture
def repository(tmp_path):
    """The files that git tracks or would, as they are now."""
    folder, author = (
        tmp_path / "source",
        ["-c", "user.name=test", "-c", "user.email=test@localhost"],
    )
    run("git", "init", folder, cwd=tmp_path)
    git = ["git", f"--git-dir={folder}/.git", f"--work-tree={ROOT}"]
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, *author, "commit", "--no-gpg-sign", "-m", "All", cwd=ROOT)
    run("git", "reset", "--hard", cwd=folder)
    return folder


@pytest.mark.exhaustive
def test_from_a_git_url_without_isolation(repository, tmp_path):
    install_and_use(tmp_path / "env", "--no-build-isolation", f"git+{repository.as_uri()}")


# Compiling takes minutes, so this gives the sdist's build the libraries that are under test.
ALREADY_BUILT = f"""
def build(libraries, folder):
    import ninja
    assert all(unit.source.exists() for library in libraries for unit in library.units)
    package = Path({str(Path(torch_fp8.__file__).parent)!r})
    return [next(package.rglob(library.file_name)) for library in libraries]
"""


def sources_in(folder):
    return {path.relative_to(folder) for path in folder.glob("csrc/**/*") if path.is_file()}


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_from_the_wheel_that_an_isolated_build_makes_of_the_sdist(repository, tmp_path, compiles):
    if not compiles:
        with (repository / "build_support/ninja.py").open("a") as file:
            file.write(ALREADY_BUILT)
    script = f"from setuptools import build_meta; build_meta.build_sdist({str(tmp_path)!r})"
    run(sys.executable, "-c", script, cwd=repository)
    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        packed = {Path(*Path(name).parts[1:]) for name in archive.getnames()}
    assert packed >= sources_in(repository) != set()
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", sdist, cwd=tmp_path)
    install_and_use(tmp_path / "env", *tmp_path.glob("*.whl"))
