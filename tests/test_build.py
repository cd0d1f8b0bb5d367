"""The build, and what importing the package does."""

import re
import subprocess
from pathlib import Path

import pytest
import torch
from processes import output_of, python

from build_support import cards, compilers, libraries, ninja, targets
from build_support.errors import BuildError
from torch_fp8.machine_code import disassembly


@pytest.fixture
def environment(monkeypatch):
    for name in (
        "TORCH_FP8_ARCHS",
        "PYTORCH_ROCM_ARCH",
        "TORCH_CUDA_ARCH_LIST",
        "HSA_OVERRIDE_GFX_VERSION",
    ):
        monkeypatch.delenv(name, raising=False)
    return monkeypatch


@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [
        ("TORCH_FP8_ARCHS", "gfx942;GFX1201, sm_90a", ["gfx1201", "gfx942", "sm_90"]),
        ("TORCH_FP8_ARCHS", "cpu", []),
        ("TORCH_FP8_ARCHS", "amd", sorted(targets.AMD_FAMILIES)),
        ("PYTORCH_ROCM_ARCH", "gfx906;gfx90a:xnack-;gfx90a:xnack+", ["gfx90a"]),
        ("TORCH_CUDA_ARCH_LIST", "7.5 8.6+PTX;Hopper;12.0", ["sm_120", "sm_86", "sm_90"]),
        ("HSA_OVERRIDE_GFX_VERSION", "10.3.0", ["gfx1030"]),
    ],
)
def test_requested_targets(environment, variable, value, expected):
    environment.setenv(variable, value)
    assert targets.requested() == expected


def test_the_cards_present(environment, tmp_path):
    for node, version in enumerate([0, 90010, 110501]):
        (tmp_path / str(node)).mkdir()
        (tmp_path / str(node) / "properties").write_text(
            f"simd_count 4\ngfx_target_version {version}\n"
        )
    environment.setattr(cards, "KFD_NODES", tmp_path)
    environment.setenv("PATH", "")
    assert targets.requested() == ["gfx1151", "gfx90a"]


@pytest.mark.parametrize(
    ("variables", "remedy"),
    [
        (
            {"TORCH_FP8_ARCHS": "gfx942", "ROCM_PATH": "/nowhere"},
            "gfx942 needs hipcc, which is not in /nowhere. Install ROCm",
        ),
        ({"TORCH_FP8_ARCHS": "sm_90", "CUDA_HOME": "/nowhere"}, "sm_90 needs nvcc"),
        ({"TORCH_FP8_ARCHS": "gfx1250"}, "gfx1250 has other matrix instructions than RDNA4"),
        ({"TORCH_FP8_ARCHS": "gfx803"}, "names gfx803. The targets are gfx908"),
    ],
)
def test_a_target_that_cannot_be_built_gives_the_remedy(environment, variables, remedy):
    for name, value in variables.items():
        environment.setenv(name, value)
    with pytest.raises(BuildError, match=remedy):
        libraries.kernel_libraries(targets.requested())


def test_only_what_changed_is_compiled_again(tmp_path, capfd):
    (folder := tmp_path / "a $ folder").mkdir()
    for name, text in {"value.h": "", "one.cpp": '#include "value.h"', "two.cpp": ""}.items():
        (folder / name).write_text(text)
    host = compilers.host()
    library = ninja.Library(
        "libx.so",
        host,
        [ninja.Unit(folder / name) for name in ("one.cpp", "two.cpp")],
        [*host, "-shared"],
    )
    ninja.build([library], tmp_path / "build")
    capfd.readouterr()
    (folder / "value.h").write_text("int value;")
    ninja.build([library], tmp_path / "build")
    log = capfd.readouterr().out
    assert "one.o" in log and "two.o" not in log


@pytest.mark.slow
def test_the_prototypes_are_torchs_own():
    source = """
        #include <type_traits>
        #include <torch/csrc/inductor/aoti_torch/generated/c_shim_aten.h>
        #include <torch/csrc/stable/c/shim.h>
        #include "OWN_HEADER"
        #define CHECK(name, ...) \\
            static_assert(std::is_same_v<decltype(&::name), decltype(fp8::torch::name)>);
        FP8_TORCH_FUNCTIONS(CHECK)
        FP8_TORCH_GPU_FUNCTIONS(CHECK)
        static_assert(fp8::torch::kAbiVersion == TORCH_VERSION_2_11_0);
    """.replace("OWN_HEADER", str(libraries.CSRC / "torch/abi.h"))
    flags = [
        f"-I{Path(torch.__file__).parent / 'include'}",
        "-DUSE_CUDA",
        "-DTORCH_TARGET_VERSION=0x020b000000000000",
    ]
    result = subprocess.run(
        [*compilers.host(), "-std=c++20", *flags, "-fsyntax-only", "-xc++", "-"],
        input=source,
        text=True,
        capture_output=True,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_importing_is_light():
    heavy = {"optuna", "rich", "transformers", "matplotlib"}
    script = "import sys, torch; a = {*sys.modules}; import torch_fp8; print(*{*sys.modules} - a)"
    assert heavy.isdisjoint(output_of("-c", script).split())


@pytest.mark.slow
def test_the_backend_variable():
    tests = ["tests/test_gemm.py", "tests/test_grouped.py", "tests/test_quantize.py"]
    chosen = "portable and (every_pair or lists or uneven or test_shapes or empty or outputs_stay)"
    assert "passed" in output_of(
        "-m", "pytest", "-q", *tests, "-k", chosen, TORCH_FP8_BACKEND="Reference"
    )
    assert (
        "TORCH_FP8_BACKEND is 'fast'"
        in python("-c", "import torch_fp8", TORCH_FP8_BACKEND="fast").stderr
    )


def test_every_table_of_targets_has_the_same_ones():
    source = (libraries.CSRC / "hip/amd_library.hip").read_text()
    assert dict(re.findall(r'{"(gfx\w+)", "(\w+)"', source)) == targets.AMD_FAMILIES
    assert disassembly._LIMITS.keys() == targets.AMD_FAMILIES.keys()
