"""The switch that makes a row's result independent of its batch."""

from contextlib import AbstractContextManager, ExitStack

from torch_fp8 import _C, backend


def batch_invariant(enabled: bool = True) -> AbstractContextManager[object]:
    """From now on, in every thread, a row's result has the same bits whatever else is in its batch.

    In a `with` statement, the earlier setting comes back at the end. A scale for a whole tensor
    that is found at run time still depends on every row.
    """
    if enabled:
        backend.require_kernels()
    undo = ExitStack()
    undo.callback(_C.set_batch_invariant, _C.is_batch_invariant())
    _C.set_batch_invariant(enabled)
    return undo
