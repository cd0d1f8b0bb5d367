"""The sources and flags of the binding and of each kernel library."""

import platform
import sysconfig
from pathlib import Path

from build_support import compilers
from build_support.ninja import Library
from build_support.targets import AMD_FAMILIES

CSRC = Path(__file__).resolve().parent.parent / "csrc"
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


def _sources(folder: str) -> dict[Path, list[str]]:
    return {source: [] for source in sorted((CSRC / folder).glob("*.cpp"))}


def binding(file_name: str) -> Library:
    import pybind11

    sources = _sources("torch")
    headers = [pybind11.get_include(), sysconfig.get_path("include")]
    sources[CSRC / "torch/module.cpp"] = [f"-isystem{folder}" for folder in headers]
    host = compilers.host()
    flags = [*LANGUAGE, *HIDDEN, "-O2", "-Wall"]
    return Library(file_name, host + flags, sources, [*host, "-shared"], ["-ldl"])


def cpu_libraries() -> list[Library]:
    host = compilers.host()
    # Without traps and errno, the compiler may vectorise loops that select between floats.
    flags = [*LANGUAGE, *HIDDEN, "-O3", "-Wall", "-fno-trapping-math", "-fno-math-errno"]
    variants = {"portable": [], **(_X86_FLAGS if platform.machine() == "x86_64" else {})}
    return [
        Library(f"libfp8_{name}.so", host + flags + extra, _sources("cpu"), [*host, "-shared"])
        for name, extra in variants.items()
    ]


def amd_library(targets: list[str]) -> Library:
    families = sorted({AMD_FAMILIES[target] for target in targets})
    sources: dict[Path, list[str]] = {CSRC / f"hip/tables/{name}.hip": [] for name in families}
    sources[CSRC / "hip/amd_library.hip"] = [f"-DFP8_TARGETS={','.join(targets)}"]
    offload = [f"--offload-arch={target}" for target in targets]
    compile = [*compilers.hipcc(targets), *LANGUAGE, *HIDDEN, "-O3", *offload]
    # The host's linker leaves the HIP runtime out: it must be the copy that torch has loaded.
    return Library("libfp8_amd.so", compile, sources, [*compilers.host(), "-shared", "-Wl,-z,lazy"])


def no_runtime_library() -> Library:
    host, source = compilers.host(), CSRC / "hip/no_runtime.cpp"
    return Library("libfp8_no_runtime.so", host + HIDDEN, {source: []}, [*host, "-shared"])


def nvidia_library(targets: list[str]) -> Library:
    def code(*versions: str) -> list[str]:
        return [f"-gencode=arch=compute_{version},code=sm_{version}" for version in versions]

    every = code(*(target.removeprefix("sm_") for target in targets))
    sources = {CSRC / "hip/tables/nvidia.cu": every, CSRC / "hip/nvidia_library.cu": every}
    if "sm_90" in targets:
        sources |= {source: code("90a") for source in sorted((CSRC / "hopper").glob("*.cu"))}
    nvcc = compilers.nvcc(targets)
    flags = [*LANGUAGE, "-O3", "--expt-relaxed-constexpr", f"-Xcompiler={','.join(HIDDEN)}"]
    # The CUDA runtime is linked statically. It shares torch's context through the driver.
    link = [*nvcc, "-shared", *every, "-Xlinker=--exclude-libs,ALL"]
    return Library("libfp8_nvidia.so", nvcc + flags, sources, link)


def kernel_libraries(targets: list[str]) -> list[Library]:
    amd = [target for target in targets if target in AMD_FAMILIES]
    nvidia = [target for target in targets if target not in AMD_FAMILIES]
    return [
        *([amd_library(amd), no_runtime_library()] if amd else []),
        *([nvidia_library(nvidia)] if nvidia else []),
        *cpu_libraries(),
    ]
