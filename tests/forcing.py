"""Forces a configuration, for tests that compare many with one answer.

An allocator would hand each call the memory of the last, with the right answer still in it.
"""

import ctypes
from contextlib import contextmanager

import torch

from torch_fp8.tuning import steering

_M_PERTURB = -6
_mallopt = ctypes.CDLL(None).mallopt


def _fill_new_memory_with_nan(on):
    """torch does so on a GPU in deterministic mode, and glibc writes the low byte's complement."""
    torch._C._set_deterministic_algorithms(on, warn_only=on)
    _mallopt(_M_PERTURB, 0x100 * on)


@contextmanager
def forced(config):
    was_on = torch.are_deterministic_algorithms_enabled()
    _fill_new_memory_with_nan(True)
    try:
        with steering.forced(config):
            yield
    finally:
        _fill_new_memory_with_nan(was_on)
