"""Tells time that grows in step with the input from time that grows faster."""

import resource


def user_time():
    """User time alone, as only a large call takes fresh pages, whose clearing can cost the most."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_utime


def seconds(call, repeats=1, clock=user_time):
    began = clock()
    for _ in range(repeats):
        call()
    return clock() - began


def grows_in_step(make_call, size):
    """Whether a call of ten times the size costs less than three times ten calls of `size`."""
    small, large = make_call(size), make_call(10 * size)
    # The system counts user time in ticks of up to 10 ms.
    slack = 0.05
    # A busy neighbour can slow any one round, but a quadratic cost fails them all.
    return any(seconds(large) < 3 * seconds(small, 10) + slack for _ in range(5))
