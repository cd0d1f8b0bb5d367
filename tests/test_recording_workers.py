"""A recording keeps the calls of workers, however they end."""

import pytest
from processes import ROOT, output_of

from torch_fp8.tuning import recording

pytestmark = pytest.mark.slow

PROGRAM = """
import ctypes, multiprocessing, os, signal, sys, time
import torch, torch_fp8

torch.set_num_threads(1)

def call(m):
    torch_fp8.gemm(*(torch.ones(shape).to(torch.float8_e4m3fn) for shape in [(m, 16), (16, 8)]))

def stuck(m, ready):
    call(m)
    ready.set()
    lock = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(lock)  # No signal interrupts it.

def graceful(m, ready):
    signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.2), call(m), sys.exit(7)))
    ready.set()
    for _ in range(600):
        time.sleep(0.1)

def terminated(context, target, m):
    worker = context.Process(target=target, args=(m, ready := context.Event()))
    worker.start()
    ready.wait()
    worker.terminate()
    worker.join(30)
    code = worker.exitcode
    worker.kill()
    return code

def fork_workers():
    fork = multiprocessing.get_context("fork")
    call(1)
    (worker := fork.Process(target=call, args=(2,))).start()
    worker.join()
    with fork.Pool(2) as pool:  # It ends its workers with SIGTERM.
        pool.map(call, [3] * 10)
    if not (child := os.fork()):
        call(4)
        os._exit(5)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 5
    assert terminated(fork, stuck, 5) == -signal.SIGTERM
    assert terminated(fork, graceful, 6) == 7
    for _ in range(5):  # A signal that comes at once ends the child, and only the child.
        (worker := fork.Process(target=time.sleep, args=(60,))).start()
        worker.terminate()
        worker.join()
        assert worker.exitcode == -signal.SIGTERM

if __name__ == "__main__":
    if sys.argv[1:]:
        with torch_fp8.record(sys.argv[1]):
            fork_workers()
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    else:
        fork_workers()
        assert terminated(multiprocessing.get_context("spawn"), stuck, 7) == -signal.SIGTERM
"""
FORKED = {1: 1, 2: 1, 3: 10, 4: 1, 5: 1, 6: 1}


@pytest.fixture
def program(tmp_path):
    (path := tmp_path / "program.py").write_text(PROGRAM)
    return path


def calls_by_m(path):
    return {problem.m: calls for problem, calls in recording.read(path).items()}


def test_workers_forked_inside_record(program, tmp_path):
    output_of(program, path := tmp_path / "calls.json", PYTHONPATH=str(ROOT))
    assert calls_by_m(path) == FORKED


def test_forked_and_spawned_workers_under_the_variable(program, tmp_path):
    output_of(program, PYTHONPATH=str(ROOT), TORCH_FP8_RECORD=str(path := tmp_path / "calls.json"))
    assert calls_by_m(path) == {**FORKED, 7: 1}
