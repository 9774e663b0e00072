"""Forked workers: their random numbers, their errors and their end."""

import contextlib
import errno
import os
import random
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

from databundle import DataSet
from databundle.base.errors import WorkerDiedError
from databundle.execution.choice import Needs, choose


@pytest.fixture(params=["random", "numpy.random", "torch"])
def generator(request):
    module = pytest.importorskip(request.param)
    if request.param == "torch":
        return module.manual_seed, lambda: module.rand(1, dtype=module.float64).item()
    return module.seed, module.random


@pytest.mark.parametrize("lazy", [False, True])
def test_random_numbers_differ_by_row_and_call_and_follow_the_seed(generator, small_batches, lazy):
    seed, draw = generator

    def numbers(number):
        seed(number)
        datasets = [DataSet({"n": range(100)}) for _ in range(2)]
        for dataset in datasets:
            dataset.apply(lambda _: draw(), "x", num_proc=2, lazy=lazy)
        return [*datasets[0]["x"], *datasets[1]["x"], draw()]

    first = numbers(1)
    assert len({*first, *numbers(2)}) == 402
    assert numbers(1) == first


def test_maps_side_by_side_draw_different_numbers():
    maps = [choose(2, Needs(holds_gil=True)).map(lambda _: np.random.random(), range(4)) for _ in range(2)]
    np.random.seed(0)
    assert len({number for pair in zip(*maps, strict=True) for number in pair}) == 8


def test_a_function_that_draws_nothing_leaves_the_generators_alone():
    np.random.seed(0), random.seed(0)
    DataSet({"n": range(9)}).apply_field(abs, "n", num_proc=2)
    assert (np.random.random(), random.random()) == (np.random.RandomState(0).random(), random.Random(0).random())


class TwoArguments(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


class WithDefault(TwoArguments):
    def __init__(self, code, reason="unknown"):
        super().__init__(code, reason)


class Slotted(TwoArguments):
    __slots__ = ("code",)


class Unreadable(OSError):
    def __init__(self, code, reason):
        super().__init__(errno.EIO, reason, "a.txt")
        self.code = code


def local_class():
    class Local(TwoArguments):
        pass

    return Local


@pytest.mark.parametrize("kind", [TwoArguments, WithDefault, Slotted, Unreadable, local_class()])
def test_an_exception_comes_back_as_itself(kind):
    def refuse(_):
        error = kind(7, "no")
        error.inner, error.retry = TwoArguments(8, "deeper"), lambda: 1
        raise error

    with pytest.raises(kind) as caught:
        DataSet({"n": range(4)}).apply(refuse, num_proc=2)
    error = caught.value
    assert (type(error), str(error), error.code, error.inner.code) == (kind, str(kind(7, "no")), 7, 8)
    assert "At row 0." in error.__notes__


@pytest.mark.parametrize(
    ("die", "cause"),
    [
        (lambda: os._exit(3), "exited with status 3"),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), "Terminated"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "memory.*num_proc"),
    ],
)
def test_a_dead_worker_is_reported_with_its_cause(die, cause):
    with pytest.raises(WorkerDiedError, match=cause):
        DataSet({"n": range(4)}).apply(lambda _: die(), num_proc=2)


BUSY = """
import itertools, os
from databundle import DataSet

def busy(row):
    os.write(1, b"busy\\n")
    sum(itertools.repeat(0))  # One call, which never lets go of the GIL.

DataSet({"n": range(2)}).apply(busy, num_proc=2)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the call must end first")
def test_busy_workers_end_with_their_parent():
    with psutil.Popen([sys.executable, "-c", BUSY], stdout=subprocess.PIPE) as parent:
        assert [parent.stdout.readline() for _ in range(2)] == [b"busy\n"] * 2
        workers = parent.children()
        parent.kill()
        try:
            parent.communicate(timeout=5)  # The pipe ends when all that hold it have.
        finally:
            for worker in workers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.kill()
    assert len(workers) == 2


def test_workers_outlive_the_thread_that_started_them_and_leave_no_files_open():
    before = psutil.Process().num_fds()
    results = choose(2, Needs(holds_gil=True)).map(abs, range(50))
    (thread := threading.Thread(target=next, args=(results,))).start()
    thread.join()
    time.sleep(0.05)
    assert list(results) == list(range(1, 50))
    assert psutil.Process().num_fds() <= before
