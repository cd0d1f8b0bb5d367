"""Runs a call that PyTorch refuses, as any program that uses torch._scaled_mm would make it."""

import torch

import torch_fp8

device = "cuda" if torch.cuda.is_available() else "cpu"
a = torch.ones(3, 100, device=device).to(torch.float8_e5m2)
b = torch.ones(100, 5, device=device).to(torch.float8_e5m2)
one = torch.ones((), device=device)

with torch_fp8.override_scaled_mm():
    print(torch._scaled_mm(a, b, one, one, out_dtype=torch.float32))
