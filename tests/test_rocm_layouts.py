"""Building on mocks of the ways in which users have ROCm."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import packaging
import pytest
from processes import ROOT, python

from build_support import cards, compilers, installation, libraries, rocm, targets
from build_support.errors import BuildError

VARIABLES = (
    *("ROCM_PATH", "ROCM_HOME", "HSA_OVERRIDE_GFX_VERSION", "UV"),
    *("TORCH_FP8_ARCHS", "PYTORCH_ROCM_ARCH", "TORCH_CUDA_ARCH_LIST"),
)
ROCMINFO = """\
Agent 1
  Name:                    AMD Ryzen 9 7950X 16-Core Processor
Agent 2
  Name:                    gfx1100
  Marketing Name:          AMD Radeon RX 7900 XTX
      Name:                    amdgcn-amd-amdhsa--gfx11-generic
"""


def program(path, text="", interpreter="/bin/sh"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!{interpreter}\n{text}\n")
    path.chmod(0o755)
    return str(path)


def add_torch(packages, version="2.13.0+rocm7.2", hip="7.2.0"):
    for name, text in {
        f"torch-{version}.dist-info/METADATA": f"Name: torch\nVersion: {version}\n",
        "torch/version.py": f"cuda = '13.0'\nhip: Optional[str] = {hip!r}\n",
    }.items():
        (packages / name).parent.mkdir(parents=True, exist_ok=True)
        (packages / name).write_text(text)


def add_sdk(prefix, name="_rocm_sdk_core"):
    """Returns the command for its real hipcc."""
    root = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": prefix}), name)
    (bitcode := root / "lib/llvm/amdgcn/bitcode").mkdir(parents=True)
    program(prefix / "bin/hipcc", "from rocm_sdk_core._cli import hipcc", prefix / "bin/python")
    return [program(root / "bin/hipcc"), f"--rocm-path={root}", f"--hip-device-lib-path={bitcode}"]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """One with no GPU, no ROCm and no torch."""
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CXX", program(tmp_path / "bin/c++"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(rocm, "SYSTEM", tmp_path / "opt")
    monkeypatch.setattr(cards, "KFD_NODES", tmp_path / "nodes")
    monkeypatch.setattr(cards, "WSL_DEVICE", tmp_path / "dxg")
    monkeypatch.setattr(installation, "package_folders", lambda: [str(tmp_path / "packages")])
    return tmp_path


def add_cards(machine, *versions):
    for node, version in enumerate([0, *versions]):
        (folder := machine / f"nodes/{node}").mkdir(parents=True)
        (folder / "properties").write_text(f"gfx_target_version {version}\n")


def offloaded():
    flags = libraries.amd_library(targets.requested()).compile
    return [flag.partition("=")[2] for flag in flags if flag.startswith("--offload-arch")]


BACKEND = """
import importlib.util, json, sys
sys.path.append({root!r})
from build_support import compilers, installation
def build_wheel(*_, **__):
    hidden = importlib.util.find_spec("_rocm_sdk_core") is None
    found = [hidden, installation.installed_torch().version, compilers.hipcc(["gfx942"])]
    sys.exit("found " + json.dumps(found))
"""


@pytest.mark.slow
def test_pips_isolation_hides_neither_torch_nor_its_sdk(tmp_path):
    """The back end only says what it finds, so that nothing is downloaded or compiled."""
    venv.create(prefix := tmp_path / "env", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": prefix}))
    # Importing pip would break setuptools, and so Inductor, for the rest of this process.
    (packages / "pip").symlink_to(metadata.distribution("pip").locate_file("pip"))
    add_torch(packages)
    hipcc = add_sdk(prefix)
    (project := tmp_path / "project").mkdir()
    (project / "packaging").symlink_to(Path(packaging.__file__).parent)
    (project / "backend.py").write_text(BACKEND.format(root=str(ROOT)))
    (project / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    )
    command = [prefix / "bin/python", "-m", "pip", "install", "--no-index", project]
    variables = {"PATH": f"{prefix}/bin:{os.defpath}", "HOME": str(tmp_path)}
    printed = subprocess.run(command, env=variables, capture_output=True, text=True).stderr
    assert f"found {json.dumps([True, '2.13.0+rocm7.2', hipcc])}" in printed


def test_uv_installs_into_the_active_environment(tmp_path, monkeypatch):
    venv.create(tmp_path, symlinks=True)
    monkeypatch.setenv("VIRTUAL_ENV", sys.prefix)
    monkeypatch.setenv("PATH", f"{sys.prefix}/bin:{tmp_path}/bin")
    monkeypatch.delenv("UV", raising=False)
    packages = sysconfig.get_path("purelib", "posix_prefix", {"base": tmp_path})
    assert packages not in installation.package_folders.__wrapped__()
    monkeypatch.setenv("UV", "uv")
    assert packages in installation.package_folders.__wrapped__()


def test_the_order_in_which_compilers_are_taken(machine, monkeypatch):
    with pytest.raises(BuildError, match="not in this environment's ROCm packages, PATH or"):
        compilers.hipcc(["gfx942"])
    for place in ("opt/llvm/bin/amdclang++", "opt/bin/hipcc", "bin/hipcc"):
        expected = program(machine / place)
        assert compilers.hipcc([]) == [expected]
    for package in ("_rocm_sdk_core_linux_x86_64", "_rocm_sdk_devel"):
        expected = program(machine / "packages" / package / "bin/hipcc")
        assert compilers.hipcc([]) == [expected]
    monkeypatch.setenv("ROCM_PATH", str(machine / "opt"))
    assert compilers.hipcc([]) == [str(machine / "opt/bin/hipcc")]


@pytest.mark.parametrize(("variable", "folder"), [("PATH", "other/bin"), ("ROCM_PATH", "other")])
def test_a_launcher_leads_to_the_real_hipcc(machine, monkeypatch, variable, folder):
    hipcc = add_sdk(machine / "other")
    monkeypatch.setenv(variable, str(machine / folder))
    assert compilers.hipcc([]) == hipcc


@pytest.mark.parametrize(
    ("version", "hip", "stops"),
    [
        ("2.9.1+rocm6.4", "6.4.4", True),
        ("2.10.0a0+git1234567", "7.1.0", True),
        ("2.11.0a0+rocm7.11.0a20251210", "7.2.0", True),
        ("2.11.0+rocm7.2", "7.2.0", False),
        ("2.15.0.dev20261001+rocm7.14", "7.14.0", False),
        ("2.9.1", None, False),
    ],
)
def test_a_rocm_torch_is_never_replaced(machine, version, hip, stops):
    add_torch(machine / "packages", version, hip)
    assert installation.installed_torch() == installation.Torch(version, hip is not None)
    if stops:
        with pytest.raises(BuildError, match="pip would replace yours with the CUDA build"):
            installation.protect_rocm_torch()
    else:
        installation.protect_rocm_torch()


@pytest.mark.slow
def test_setup_stops_before_it_gives_pip_the_requirements(tmp_path):
    add_torch(tmp_path, "2.9.1+rocm6.4")
    result = python("setup.py", "--requires", PYTHONPATH=str(tmp_path))
    assert result.returncode == 1 and result.stdout == ""
    assert result.stderr.startswith("torch_fp8: this environment has the ROCm build of torch 2.9.1")


@pytest.mark.parametrize(
    ("name", "text"),
    [("bin/rocminfo", ROCMINFO), ("llvm/bin/offload-arch", "gfx1100:xnack-\ngfx1100")],
)
def test_wsl2(machine, name, text):
    add_torch(machine / "packages")
    (machine / "dxg").touch()
    program(machine / "opt/bin/rocminfo", "echo ROCk module is NOT loaded; exit 1")
    with pytest.raises(BuildError, match=r"under WSL2 .* Set TORCH_FP8_ARCHS"):
        targets.requested()
    program(machine / "opt" / name, f"print({text!r})", sys.executable)
    assert targets.requested() == ["gfx1100"]


def test_a_gpu_without_kernels_gets_empty_code(machine, monkeypatch):
    add_torch(machine / "packages")
    add_cards(machine, 90012, 100306, 110000)
    program(machine / "opt/bin/hipcc")
    assert targets.requested() == ["gfx1036", "gfx1100"]
    assert offloaded() == ["gfx1036", "gfx1100", "gfx90c"]
    monkeypatch.setenv("TORCH_FP8_ARCHS", "gfx1100")
    assert offloaded() == ["gfx1100", "gfx1036", "gfx90c"]
    flags = {flag for unit in libraries.amd_library(["gfx1100"]).units for flag in unit.flags}
    assert not any("gfx1036" in flag or "gfx90c" in flag for flag in flags)


def test_an_integrated_gpu_that_the_compiler_does_not_know(machine):
    add_torch(machine / "packages")
    add_cards(machine, 110503, 120001)
    program(machine / "opt/bin/hipcc", 'case "$*" in *gfx1153*) exit 1; esac')
    assert offloaded() == ["gfx1201"]


def test_a_ryzen_without_rocm_builds_for_its_other_card(machine):
    add_torch(machine / "packages", "2.13.0", None)
    add_cards(machine, 100306)
    assert targets.requested() == []
    program(machine / "bin/nvidia-smi", "echo 8.9")
    assert targets.requested() == ["sm_89"]


def test_gfx1250_is_not_taken_for_rdna4(machine):
    add_torch(machine / "packages")
    add_cards(machine, 120500)
    with pytest.raises(BuildError, match="gfx1250 has other matrix instructions than RDNA4"):
        targets.requested()
