import ctypes
import os
import tempfile
import zlib

# Tests neither read nor write the user's own database.
_DATABASE = tempfile.TemporaryDirectory(prefix="torch_fp8_tests_")
os.environ["TORCH_FP8_TUNING_DB"] = _DATABASE.name
# Test workers share the cores, so a thread that spins would hold up the one that it waits for.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# On a GPU, transformers would download kernels as it loads a model.
os.environ.setdefault("USE_HUB_KERNELS", "NO")

import pytest  # noqa: E402
import simulator  # noqa: E402
import torch  # noqa: E402

from torch_fp8 import _C, libraries  # noqa: E402
from torch_fp8.devices import target_of  # noqa: E402
from torch_fp8.tuning import database  # noqa: E402

_CPU_TARGETS = ["portable", "avx2", "avx512"]
CPUS = _CPU_TARGETS[: _CPU_TARGETS.index(libraries.cpu_target()) + 1]
NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
GPU = pytest.param("gpu", marks=NEEDS_GPU)
SIMULATED = [pytest.param(target, marks=pytest.mark.simulated) for target in simulator.TARGETS]


def pytest_addoption(parser):
    parser.addoption(
        "--families",
        type=int,
        default=len(simulator.TARGETS),
        help="how many simulated AMD families run each test that takes `device`. They take turns.",
    )


def pytest_collection_modifyitems(config, items):
    targets = list(simulator.TARGETS)

    def has_its_turn(item):
        target = item.callspec.params.get("device") if hasattr(item, "callspec") else None
        if target not in targets:
            return True
        first = zlib.crc32(item.nodeid.replace(target, "").encode())
        return (targets.index(target) - first) % len(targets) < config.getoption("families")

    config.hook.pytest_deselected(items=[item for item in items if not has_its_turn(item)])
    items[:] = filter(has_its_turn, items)


def serve_cpu_tensors_with(target, exact_wmma=True):
    """Most tests demand equality on signed integers, which gfx11's own adder does not give."""
    path = libraries.path_of(target) if target in CPUS else simulator.library_of(target)
    if target not in CPUS:
        ctypes.CDLL(path).simulator_make_wmma_exact(exact_wmma)
    _C.use_cpu_library(str(path))


def _select(name):
    if name != "gpu":
        serve_cpu_tensors_with(name)
    return torch.device("cuda" if name == "gpu" else "cpu")


@pytest.fixture(params=[*CPUS, *SIMULATED, GPU])
def device(request):
    """Every back end: each CPU library, each simulated AMD family, and the GPU."""
    return _select(request.param)


@pytest.fixture(params=[CPUS[-1], GPU])
def real_device(request):
    return _select(request.param)


@pytest.fixture(params=[GPU])
def gpu(request):
    return _select(request.param)


@pytest.fixture
def hopper(gpu):
    if target_of(gpu).name != "sm_90":
        pytest.skip("the GPU is not sm_90")
    return gpu


@pytest.fixture
def tuning_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FP8_TUNING_DB", str(tmp_path / "db"))
    yield tmp_path / "db"
    monkeypatch.undo()
    database.activate()


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    yield
    serve_cpu_tensors_with(CPUS[-1])
