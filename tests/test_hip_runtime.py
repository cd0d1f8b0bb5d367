"""Which HIP runtime the AMD library gets in a process that holds two. All the files are mocks."""

import subprocess
import sys

import pytest
from processes import output_of

from build_support import compilers
from torch_fp8 import libraries

pytestmark = pytest.mark.slow

RUNTIME = 'extern "C" const char* __hipRegisterFatBinary() { return "%s"; }'
CLIENT = """extern "C" const char* __hipRegisterFatBinary();
const char* runtime = __hipRegisterFatBinary();"""

# A ROCm torch would bring a real runtime, so this imports one module of the package and no torch.
# Each order of loading runs in a fork, as a library cannot be unloaded.
SCRIPT = """
import ctypes, os, sys, types
sys.modules.update({name: types.ModuleType(name) for name in ("torch", "torch_fp8")})
sys.modules["torch_fp8"].__path__ = ["torch_fp8"]
from torch_fp8 import libraries
folder, *orders = sys.argv[1:]
for order in orders:
    if os.fork() == 0:
        for name in order.split():
            mode = os.RTLD_GLOBAL if name.endswith("+") else os.RTLD_LOCAL
            ctypes.CDLL(f"{folder}/{name.rstrip('+')}.so", mode=mode)
        try:
            libraries.share_hip_runtime()
            ours = ctypes.CDLL(f"{folder}/ours.so")
            users = (ctypes.CDLL("libtorch_hip.so"), ours)
            print(*(ctypes.c_char_p.in_dll(each, "runtime").value.decode() for each in users))
        except (OSError, RuntimeError) as error:
            print(error)
        sys.stdout.flush()
        os._exit(0)
    os.wait()
"""
# A + makes a library's symbols global. The result names torch's runtime, and then ours.
ORDERS = {
    "torch": "bundled bundled",
    "torch_without_plt": "bundled bundled",
    "libamdhip64 torch": "bundled bundled",
    "torch libamdhip64": "bundled bundled",
    "libamdhip64+ torch": "system system",
    "libamdhip64+ torch_without_plt": "system system",
    "torch+ libamdhip64+": "bundled bundled",
    "torch libamdhip64+": "another HIP runtime was loaded globally, and hides the one that torch",
    "libamdhip64": "torch has not loaded libtorch_hip.so",
}


def test_it_is_the_one_that_torch_calls(tmp_path):
    def build(name, source, *flags):
        command = [*compilers.host(), "-shared", "-fPIC", "-o", tmp_path / f"{name}.so"]
        subprocess.run(
            [*command, "-xc++", "-", "-xnone", *flags], input=source, text=True, check=True
        )

    build("libamdhip64", RUNTIME % "system")
    build("libamdhip64-1a2b", RUNTIME % "bundled")
    as_torch = [tmp_path / "libamdhip64-1a2b.so", "-Wl,-soname,libtorch_hip.so"]
    build("torch", CLIENT, *as_torch)
    build("torch_without_plt", CLIENT, *as_torch, "-fno-plt")
    # Its variable must not resolve to that of a global torch.
    build("ours", CLIENT, "-Wl,-Bsymbolic")
    lines = output_of("-c", SCRIPT, tmp_path, *ORDERS).splitlines()
    for (order, expected), line in zip(ORDERS.items(), lines, strict=True):
        assert line.startswith(expected), order


def test_the_tools_are_found_in_torchs_packages(tmp_path, monkeypatch):
    for name in ("ROCM_PATH", "ROCM_HOME"):
        monkeypatch.delenv(name, raising=False)
    (core := tmp_path / "_rocm_sdk_core").mkdir()
    (core / "__init__.py").touch()
    for package in ("_rocm_sdk_core", "_rocm_sdk_devel"):
        monkeypatch.delitem(sys.modules, package, raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(libraries, "_SYSTEM_ROCM", tmp_path / "opt")
    assert libraries.rocm_root() == core
    (tmp_path / "opt").mkdir()
    assert libraries.rocm_root() == tmp_path / "opt"
