"""Forces a configuration, for tests that compare many with one answer."""

from contextlib import contextmanager

import torch

from torch_fp8.tuning import steering


@contextmanager
def forced(config):
    """A GPU's allocator would hand each call the memory of the last, with the right answer in it.
    In deterministic mode, torch fills new tensors with NaN."""
    was_on = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        with steering.forced(config):
            yield
    finally:
        torch._C._set_deterministic_algorithms(was_on)
