"""Measures AMD kernels from their machine code, with no card. Nothing here is a timing."""
