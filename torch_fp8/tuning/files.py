"""What `benchmarks/models.py` imports of `torch_fp8.files`."""

from torch_fp8.files import read, updating, write

__all__ = ["read", "updating", "write"]
