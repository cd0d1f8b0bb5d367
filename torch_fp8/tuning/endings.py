"""Runs an action at the two endings that skip `atexit`: `os._exit`, with which a forked worker
leaves, and SIGTERM, with which a pool stops its workers."""

import ctypes
import os
import signal
import threading
from collections.abc import Callable
from typing import NoReturn


class Endings:
    """Calls `action` before a process ends. Nothing is changed until it is told to watch."""

    def __init__(self, action: Callable[[], None], is_needed: Callable[[], bool]) -> None:
        self._action, self._is_needed = action, is_needed
        self._is_watching = False
        self._pipe: tuple[int, int] | None = None
        self._forking = threading.local()

    def watch(self) -> None:
        """Watches `os._exit`, and SIGTERM in each child that is forked while `is_needed`."""
        if self._is_watching:
            return
        self._is_watching, exit_now = True, os._exit
        os.register_at_fork(
            before=self._before_fork,
            after_in_parent=self._after_fork,
            after_in_child=self._after_fork_in_child,
        )

        def act_and_exit(status: int) -> NoReturn:
            try:
                self._action()
            finally:
                exit_now(status)

        os._exit = act_and_exit

    def watch_sigterm(self) -> None:
        """Unless the program handles or ignores it.

        A thread does the work, woken through a pipe, because Python's handlers wait for the main
        thread, which may be stuck in a collective or on a pool's lock.
        """
        is_free = signal.getsignal(signal.SIGTERM) in (signal.SIG_DFL, self._wake)
        if self._pipe or not is_free or threading.current_thread() is not threading.main_thread():
            return
        self._pipe = reader, writer = os.pipe()
        os.set_blocking(writer, False)
        if (other := signal.set_wakeup_fd(writer)) != -1:
            signal.set_wakeup_fd(other)  # An event loop has it, and `_wake` will do instead.
        signal.signal(signal.SIGTERM, self._wake)
        threading.Thread(target=self._wait, args=(reader,), daemon=True).start()

    def _wake(self, number: int, _: object) -> None:
        if self._pipe:
            os.write(self._pipe[1], bytes([number]))

    def _wait(self, reader: int) -> None:
        while numbers := os.read(reader, 64):
            if signal.SIGTERM in numbers and signal.getsignal(signal.SIGTERM) == self._wake:
                try:
                    self._action()
                finally:
                    # signal.signal is only for the main thread. A null handler is the default.
                    ctypes.CDLL(None).signal(signal.SIGTERM, None)
                    os.kill(os.getpid(), signal.SIGTERM)

    def _before_fork(self) -> None:
        """Until a child has its own pipe, its SIGTERM would end the parent."""
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def _after_fork(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._forking.mask)

    def _after_fork_in_child(self) -> None:
        try:
            if inherited := self._pipe:
                if (other := signal.set_wakeup_fd(-1)) != inherited[1]:
                    signal.set_wakeup_fd(other)
                self._pipe = None
                for end in inherited:
                    os.close(end)
            if inherited or self._is_needed():
                self.watch_sigterm()
        finally:
            self._after_fork()
