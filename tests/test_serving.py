"""The plugins for vLLM and SGLang. A server reads its card once, at import, so the cases in
`serving` run in a process for each card."""

import importlib
import logging
import os
import re
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from processes import ROOT, output_of

import torch_fp8
from torch_fp8.integrations.serving import products
from torch_fp8.integrations.serving.host import Host, require_parameters
from torch_fp8.tuning import recording, workloads
from torch_fp8.tuning.problem import Problem

SERVERS = Path(sys.prefix) / "servers"
# By default the servers report usage, and find their own address by probing an outside one.
OFFLINE = {
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}
CARDS = {"MI210": "gfx90a", "RDNA3": "gfx1100", "RDNA4": "gfx1201", "MI300": "gfx942"}


@pytest.fixture
def run(tmp_path):
    if not (SERVERS / "requirements.txt").exists() and not os.getenv("CI"):
        pytest.skip("scripts/servers installs the servers")
    environment = OFFLINE | {
        "PYTHONPATH": os.pathsep.join([str(SERVERS), str(ROOT)]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TORCH_FP8_SERVING": "",
        "CUDA_VISIBLE_DEVICES": "",
        "HIP_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "HOME": str(tmp_path),  # The servers keep caches there.
    }
    return lambda *arguments, **more: output_of(*arguments, **environment | more)


def assert_all_pass(run, card, *names):
    files = [f"tests/serving/{name}.py" for name in names]
    output = run("-m", "pytest", "-q", "-p", "no:cacheprovider", *files, TEST_CARD=CARDS[card])
    assert re.search(r"^\d+ passed(, \d+ warnings?)? in ", output, re.MULTILINE), output


@pytest.mark.slow
# The usual two have both architectures and both encodings, and only one has an FP8 unit.
@pytest.mark.parametrize(
    "card",
    [
        pytest.param(card, marks=[pytest.mark.exhaustive] * (card not in ("RDNA3", "MI300")))
        for card in CARDS
    ],
)
def test_vllm(run, card):
    names = ("linear", "experts", "narrow_linear", "fp4_experts", "integer_experts", "attention")
    assert_all_pass(run, card, *(f"vllm_{name}" for name in names))


@pytest.mark.slow
def test_sglang(run):
    assert_all_pass(run, "MI210", "sglang_layers")


# Any question about a device could initialise it, and the server could then not fork its workers.
ENTER = """
import importlib.metadata, importlib.util, sys, torch
package, group = sys.argv[1:]
sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
torch.version.hip, asked = "7.0", []
for name in ("_lazy_init", "is_available", "device_count", "get_device_properties"):
    setattr(torch.cuda, name, lambda *_, name=name: asked.append(name))
(plugin,) = importlib.metadata.entry_points(group=group, name="torch_fp8")
plugin.load()()
imported = [name for name in sys.modules if name.startswith(package + ".")]
print(sys.modules[plugin.module].HOST.mode, asked, imported)
"""


@pytest.mark.slow
@pytest.mark.parametrize("group", ["vllm.general_plugins", "sglang.srt.plugins"])
def test_the_entry_point_touches_neither_the_gpu_nor_the_hosts_modules(run, group):
    assert run("-c", ENTER, group.partition(".")[0], group) == "auto [] []\n"


@pytest.fixture
def server(tmp_path, monkeypatch, caplog, request):
    """A package of two modules, of which one imports the other's function, and its Host."""
    name = "server_" + re.sub(r"\W", "_", request.node.name)
    (tmp_path / name).mkdir()
    (tmp_path / name / "__init__.py").write_text("__version__ = '9.1'")
    (tmp_path / name / "kernels.py").write_text("def product(x): return 2 * x")
    (tmp_path / name / "layers.py").write_text("from .kernels import product")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("TORCH_FP8_SERVING", raising=False)
    caplog.set_level(logging.INFO)
    importlib.import_module(name)
    return Host("Server", name)


def enter(host, module="kernels", parameters=("x",)):
    def hook(kernels):
        require_parameters(kernels.product, parameters)
        host.wrap(kernels.product, lambda original, x: original(x) + 1)

    host.enter({f"{host.package}.{module}": hook})


def result(host):
    return importlib.import_module(f"{host.package}.layers").product(5)


def test_a_hook_waits_for_the_hosts_own_import(server):
    enter(server)
    assert f"{server.package}.kernels" not in sys.modules
    assert result(server) == 11


def test_a_hook_finds_a_module_under_folders_that_are_not_packages(server, tmp_path, caplog):
    (folder := tmp_path / server.package / "runtime/layers").mkdir(parents=True)
    (folder / "kernels.py").write_text("def product(x): return 2 * x")
    enter(server, "runtime.layers.kernels")
    kernels = importlib.import_module(f"{server.package}.runtime.layers.kernels")
    assert (kernels.product(5), caplog.messages) == (11, [])


def test_a_late_hook_reaches_the_importers_and_only_once(server):
    assert result(server) == 10
    enter(server)
    enter(server)
    assert result(server) == 11


@pytest.mark.parametrize(
    ("value", "mode", "lines"),
    [("", "auto", 0), (" All", "all", 0), ("off", "off", 0), ("0", "off", 1)],
)
def test_the_variable(server, monkeypatch, caplog, value, mode, lines):
    monkeypatch.setenv("TORCH_FP8_SERVING", value)
    enter(server)
    assert (server.mode, result(server)) == (mode, 10 if mode == "off" else 11)
    assert len(caplog.messages) == lines == caplog.text.count("Use one of auto, all, off")


@pytest.mark.parametrize(
    ("change", "detail"),
    [({"module": "moved"}, "there is no"), ({"parameters": ["x", "y"]}, "product takes x")],
)
def test_with_other_hooks_it_says_so_in_one_line(server, caplog, change, detail):
    enter(server, **change)
    assert result(server) == 10
    (line,) = caplog.messages
    assert "Server 9.1" in line and detail in line and "\n" not in line


def tuned_from(path, calls):
    recording._add(path, calls)
    return workloads.read(str(path), Problem(1, 1, 1))


def test_a_servers_many_batch_sizes_are_thinned_for_the_tuner(tmp_path):
    calls = Counter({Problem(m, 64, 128): 1 for m in range(1, 4097)})
    calls[Problem(1000, 64, 128)] = 50
    tuned = tuned_from(tmp_path / "calls.json", calls)
    sizes = sorted(problem.m for problem in tuned)
    assert tuned.total() == calls.total() and len(sizes) <= 48 and {1, 2, 4, 1000} <= set(sizes)
    assert all(any(1 / 1.2 < m / size < 1.2 for size in sizes) for m in range(1, 4097))


def test_an_idle_workers_empty_batch_leaves_a_file_that_the_tuner_reads(tmp_path):
    weight, scale = torch_fp8.quantize(torch.randn(64, 128))
    with torch_fp8.record(path := tmp_path / "calls.json"):
        for tokens in (0, 3):
            products.linear(torch.ones(tokens, 128), weight.t(), scale.t(), None, "row")
    assert [each.m for each in workloads.read(str(path), Problem(1, 1, 1))] == [3]


def test_a_few_batch_sizes_are_all_tuned(tmp_path):
    calls = Counter({Problem(m, n, 128): m for m in range(1000, 1032) for n in (64, 256)})
    assert tuned_from(tmp_path / "calls.json", calls) == calls
