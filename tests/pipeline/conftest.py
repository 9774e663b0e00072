import os
from itertools import count

import pytest


def _dies_at_step(step, action):
    """Runs `action` in a child that vanishes, as if killed, before its nth change to the disk. True if it did."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 9)
        return status == 9
    steps = count()
    for name in ("replace", "remove", "unlink", "fsync"):
        real = getattr(os, name)
        setattr(os, name, lambda *a, real=real, **k: os._exit(9) if next(steps) == step else real(*a, **k))
    try:
        action()
        os._exit(0)
    finally:
        os._exit(1)


@pytest.fixture
def dies_at_step():
    return _dies_at_step
