"""Chores that repeat on a thread of their own, and stand aside for a fork, as a child would inherit their locks."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from time import monotonic

_chores: set["_Chore"] = set()
os.register_at_fork(after_in_child=_chores.clear)


class _Chore:
    def __init__(self, action: Callable[[], None], seconds: float) -> None:
        self._action = action
        self._seconds = seconds
        self._due = monotonic() + seconds

    def start(self) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._repeat, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _repeat(self) -> None:
        while not self._stopped.wait(self._due - monotonic()):
            self._action()
            self._due = monotonic() + self._seconds


@contextlib.contextmanager
def repeating(action: Callable[[], None], seconds: float) -> Iterator[None]:
    chore = _Chore(action, seconds)
    chore.start()
    _chores.add(chore)
    try:
        yield
    finally:
        _chores.discard(chore)
        chore.stop()


@contextlib.contextmanager
def chores_paused() -> Iterator[None]:
    paused = list(_chores)
    _chores.difference_update(paused)
    for chore in paused:
        chore.stop()
    try:
        yield
    finally:
        for chore in paused:
            chore.start()
            _chores.add(chore)
