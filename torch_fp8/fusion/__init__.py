"""Fuses the work around `fp8::linear` under torch.compile."""
