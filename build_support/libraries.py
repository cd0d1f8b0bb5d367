"""The sources and flags of the binding and of each kernel library."""

import platform
import sysconfig
from pathlib import Path

from build_support import compilers, rocm
from build_support.ninja import Library, Unit, jobs
from build_support.targets import AMD_FAMILIES, bystanders

CSRC = Path(__file__).resolve().parent.parent / "csrc"
_UNIT = CSRC / "hip/targets/unit.hip"
LANGUAGE = ["-std=c++20", f"-I{CSRC}"]
HIDDEN = ["-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden"]

# One library for each, so that no inline function built for one can be called from another.
_X86_FLAGS = {
    "avx2": ["-mavx2", "-mfma", "-mf16c"],
    # GCC 12 warns about its own AVX-512 header.
    "avx512": [
        "-mavx512f",
        "-mavx512bw",
        "-mavx512dq",
        "-mavx512vl",
        "-mfma",
        "-mf16c",
        "-Wno-uninitialized",
        "-Wno-maybe-uninitialized",
    ],
}


# Left to itself, ROCm 7.2 puts a large tile's accumulators in AGPRs, and moves each out and
# back to promote it. Clang 22 needs no telling, and ROCm 6.4 has no such option.
_ACCUMULATORS_IN_VGPRS = ["-mllvm", "-amdgpu-mfma-vgpr-form"]

# Each unit of a table spends several seconds on the headers, so there are no more than run at once.
_MOST_TABLE_UNITS = 8


def _units(folder: str) -> list[Unit]:
    return [Unit(source) for source in sorted((CSRC / folder).glob("*.cpp"))]


def table_units(family: str, flags: list[str], count: int = 0) -> list[Unit]:
    count = count or min(jobs(), _MOST_TABLE_UNITS)
    share = [f"-DFP8_FAMILY={family}", f"-DFP8_UNITS={count}"]
    return [
        Unit(_UNIT, [*flags, *share, f"-DFP8_UNIT={index}"], f"{family}_{index}")
        for index in range(count)
    ]


def cast_unit(family: str, flags: list[str]) -> Unit:
    return Unit(_UNIT, [*flags, f"-DFP8_FAMILY={family}"], f"{family}_casts")


def binding(file_name: str) -> Library:
    import pybind11

    headers = [pybind11.get_include(), sysconfig.get_path("include")]
    host = compilers.host()
    flags = [*LANGUAGE, *HIDDEN, "-O2", "-Wall", *(f"-isystem{folder}" for folder in headers)]
    units = _units("torch") + _units("dispatch")
    return Library(file_name, host + flags, units, [*host, "-shared"], ["-ldl"])


def cpu_libraries() -> list[Library]:
    host = compilers.host()
    # Without traps and errno, the compiler may vectorise loops that select between floats.
    flags = [*LANGUAGE, *HIDDEN, "-O3", "-Wall", "-fno-trapping-math", "-fno-math-errno"]
    variants = {"portable": [], **(_X86_FLAGS if platform.machine() == "x86_64" else {})}
    return [
        Library(f"libfp8_{name}.so", host + flags + extra, _units("cpu"), [*host, "-shared"])
        for name, extra in variants.items()
    ]


def amd_library(targets: list[str]) -> Library:
    units = [Unit(CSRC / "hip/amd_library.hip", [f"-DFP8_TARGETS={','.join(targets)}"])]
    for family in sorted({AMD_FAMILIES[target] for target in targets}):
        macros = [f"__{target}__" for target in targets if AMD_FAMILIES[target] == family]
        own = [f"-DFP8_OWN_TARGETS={'+'.join(macros)}"]
        units += [*table_units(family, own), cast_unit(family, own)]
    offload = [f"--offload-arch={target}" for target in targets + bystanders(targets)]
    compile = [*compilers.hipcc(targets), *LANGUAGE, *HIDDEN, "-O3", *offload]
    if rocm.compiles_for(targets[0], *_ACCUMULATORS_IN_VGPRS):
        compile += _ACCUMULATORS_IN_VGPRS
    # The host's linker leaves the HIP runtime out: it must be the copy that torch has loaded.
    return Library("libfp8_amd.so", compile, units, [*compilers.host(), "-shared", "-Wl,-z,lazy"])


def no_runtime_library() -> Library:
    host, source = compilers.host(), CSRC / "hip/no_runtime.cpp"
    return Library("libfp8_no_runtime.so", host + HIDDEN, [Unit(source)], [*host, "-shared"])


def nvidia_library(targets: list[str]) -> Library:
    def code(*versions: str) -> list[str]:
        return [f"-gencode=arch=compute_{version},code=sm_{version}" for version in versions]

    every = code(*(target.removeprefix("sm_") for target in targets))
    others = [
        Unit(CSRC / "hopper" / name, code("90a")) for name in ("attention/unit.cu", "cost.cpp")
    ]
    units = [*table_units("hopper", code("90a")), *others] if "sm_90" in targets else []
    units += [*table_units("nvidia", every), cast_unit("nvidia", every)]
    units.append(Unit(CSRC / "hip/nvidia_library.cu", every))
    nvcc = compilers.nvcc(targets)
    flags = [*LANGUAGE, "-O3", "--expt-relaxed-constexpr", f"-Xcompiler={','.join(HIDDEN)}"]
    # The CUDA runtime is linked statically. It shares torch's context through the driver.
    link = [*nvcc, "-shared", *every, "-Xlinker=--exclude-libs,ALL"]
    return Library("libfp8_nvidia.so", [*nvcc, "-x", "cu", *flags], units, link)


def kernel_libraries(targets: list[str]) -> list[Library]:
    amd = [target for target in targets if target in AMD_FAMILIES]
    nvidia = [target for target in targets if target not in AMD_FAMILIES]
    return [
        *([amd_library(amd), no_runtime_library()] if amd else []),
        *([nvidia_library(nvidia)] if nvidia else []),
        *cpu_libraries(),
    ]
