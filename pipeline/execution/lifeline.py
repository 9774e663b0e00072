"""Ends a forked worker as soon as its parent is gone, even in the midst of a call that holds the GIL.

The kernel signals the worker when a pipe loses its only writer. PR_SET_PDEATHSIG would not do: it fires when the
forking thread ends, which a map may outlive.
"""

import fcntl
import os
import signal

_held: set[int] = set()


def _let_go() -> None:
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_let_go)  # Any child that kept one would keep a worker alive.


class Lifeline:
    def __init__(self) -> None:
        self._parent = os.getpid()
        self._watched, self._writer = os.pipe()
        _held.add(self._writer)

    def watch(self) -> None:
        """In the worker."""
        if hasattr(fcntl, "F_SETSIG"):
            fcntl.fcntl(self._watched, fcntl.F_SETSIG, signal.SIGKILL)
        else:  # On macOS, it has to wait for the interpreter.
            signal.signal(signal.SIGIO, lambda *_: os._exit(1))
        fcntl.fcntl(self._watched, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(self._watched, fcntl.F_SETFL, os.O_ASYNC)
        if os.getppid() != self._parent:
            os._exit(1)

    def close(self) -> None:
        if os.getpid() == self._parent:
            _held.remove(self._writer)
            os.close(self._writer)
            os.close(self._watched)
