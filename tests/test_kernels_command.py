"""torch_fp8-kernels with LLVM tools that do not know the target."""

import pytest

from torch_fp8 import devices
from torch_fp8.cli import kernels
from torch_fp8.machine_code import disassembly


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo 'LLVM ERROR: no disassembler' >&2; echo Stack dump >&2; exit 1", "no disassembler"),
        ("kill -9 $$", "status -9"),
        ("echo \"'gfx942' is not a recognized processor\" >&2", "not a recognized processor"),
        ("true", "listing lacks 'gemm'"),
    ],
)
def test_an_old_tool_gives_one_line(tmp_path, monkeypatch, capsys, script, cause):
    for name, body in {"objdump": script, "readelf": "true", "cxxfilt": "cat"}.items():
        (tool := tmp_path / f"llvm-{name}").write_text(f"#!/bin/sh\n{body}\n")
        tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(disassembly, "rocm_root", lambda: tmp_path)
    # Stand-ins for a build with AMD kernels, which not every machine has.
    kernel = devices.Kernel("gemm", "symbol", (16, 16, 16), 64, 0)
    target = devices.Target("gfx942", 304, "e4m3fnuz", (kernel,))
    monkeypatch.setattr(devices, "absent_amd_target", lambda name: target)
    monkeypatch.setattr(disassembly, "code_objects", lambda *_: [b""])

    with pytest.raises(SystemExit) as stop:
        kernels.main(["gfx942"])
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2 and cause in line and "ROCM_PATH" in line
