"""Layers that run on the FP8 operators."""

from torch_fp8.nn.conv import Conv1d, Conv2d, Conv3d
from torch_fp8.nn.experts import Experts, GroupedLinear
from torch_fp8.nn.gated_mlp import GatedMLP
from torch_fp8.nn.linear import Linear

__all__ = ["Conv1d", "Conv2d", "Conv3d", "Experts", "GatedMLP", "GroupedLinear", "Linear"]
