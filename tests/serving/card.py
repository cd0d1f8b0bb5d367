"""Makes this process look to a server like one with an AMD card. Tensors stay on the CPU."""

import os
from types import SimpleNamespace

import torch
from oracle import E4M3, E4M3Z

import torch_fp8

TARGET = os.environ["TEST_CARD"]
HAS_FP8 = TARGET in ("gfx942", "gfx1201")
NATIVE = E4M3Z if TARGET == "gfx942" else E4M3
PROPERTIES = SimpleNamespace(
    name=TARGET, gcnArchName=f"{TARGET}:xnack-", multi_processor_count=64, total_memory=2**36
)


def plug_in():
    torch.cuda.get_device_properties = lambda *_: PROPERTIES
    torch_fp8.ops.native_dtype = lambda *_: NATIVE
