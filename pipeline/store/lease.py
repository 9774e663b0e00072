"""Keeps two runs off one prefix, on any storage: each announces itself in a file, then looks for the other's."""

import contextlib
import os
import random
import socket
import time
import uuid
from collections.abc import Callable, Iterator

from databundle.base import storage
from databundle.base.background import repeating
from databundle.base.errors import UnavailableError

WHOLE_RUN = "all"
_RENEW_SECONDS = 15
_EXPIRE_SECONDS = 90
_ATTEMPTS = 3

_held: set[str] = set()


class TakenError(UnavailableError):
    """Another run holds the lease."""


@contextlib.contextmanager
def lease(meta: str, scope: str = WHOLE_RUN) -> Iterator[Callable[[], None]]:
    """Hold the whole prefix, or one named share of it. Yields a check that raises if the lease has been lost."""
    folder = f"{meta}/running"
    own = f"{scope}@{socket.gethostname()}@{os.getpid()}@{uuid.uuid4().hex}.lease"
    address = f"{folder}/{own}"
    renewed = time.time()

    def check() -> None:
        """Free while the lease is fresh, so it can be asked for every batch."""
        if time.time() - renewed > 2 * _RENEW_SECONDS and not storage.exists(address):
            raise UnavailableError(f"This run was silent for so long that another took over {meta}. Let that one end.")

    def renew() -> None:
        nonlocal renewed
        with contextlib.suppress(UnavailableError):
            if storage.exists(address):
                storage.put(address, b"running")
                renewed = time.time()

    _held.add(own)
    try:
        with repeating(renew, _RENEW_SECONDS):
            _acquire(folder, own)
            yield check
    finally:
        _held.discard(own)
        with contextlib.suppress(UnavailableError):
            storage.remove(address)
        if scope == WHOLE_RUN:  # Another share may be about to write into them.
            storage.remove_if_empty(folder)
            storage.remove_if_empty(meta)


def _acquire(folder: str, own: str) -> None:
    for _ in range(_ATTEMPTS):
        storage.put(f"{folder}/{own}", b"running")
        rivals = [name for name in storage.names_in(folder) if _conflicts(name, own) and _alive(folder, name, own)]
        if not rivals:
            return
        # Two runs that start together see each other; both step back, for different times.
        storage.remove(f"{folder}/{own}")
        time.sleep(random.SystemRandom().uniform(0, 0.2))
    _, host, process, _ = rivals[0].split("@")
    raise TakenError(
        f"Another run is writing this output: process {process} on {host}. Wait for it, or choose another prefix. "
        f"The claim of a dead run on another machine lapses within {_EXPIRE_SECONDS} s."
    )


def _conflicts(name: str, own: str) -> bool:
    if name.startswith(own) or name.count("@") != 3:
        return False
    scopes = {name.partition("@")[0], own.partition("@")[0]}
    return len(scopes) == 1 or WHOLE_RUN in scopes


def _alive(folder: str, name: str, own: str) -> bool:
    _, host, process, _ = name.split("@")
    theirs, now = (storage.modified(f"{folder}/{lease_name}") for lease_name in (name, own))
    if theirs is None:
        return False
    if host != socket.gethostname():
        alive = now is None or now - theirs < _EXPIRE_SECONDS
    elif int(process) == os.getpid():  # A restarted container gets the same number again.
        alive = name.startswith(tuple(_held))
    else:
        alive = _was_running(int(process), at=theirs)
    if not alive:
        storage.remove(f"{folder}/{name}")
    return alive


def _was_running(process: int, at: float) -> bool:
    """Whether the process lives, and is not a later one that was given the same number."""
    import psutil

    try:
        found = psutil.Process(process)
        return bool(found.status() != psutil.STATUS_ZOMBIE and found.create_time() < at + _EXPIRE_SECONDS)
    except psutil.NoSuchProcess:
        return False
