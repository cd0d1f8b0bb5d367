"""Layers that run on the FP8 operators."""

from torch_fp8.nn.linear import Linear

__all__ = ["Linear"]
