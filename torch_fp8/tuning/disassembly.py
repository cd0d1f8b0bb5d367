"""What `benchmarks/amd_loops.py` imports of `torch_fp8.machine_code.disassembly`."""

from torch_fp8.machine_code.disassembly import read

__all__ = ["read"]
