import os
import signal
import threading
import time

import pytest

from databundle.base.addresses import redact
from databundle.base.errors import UsageError, WorkerDiedError
from databundle.base.quantities import parse_count
from databundle.base.settings import batch_bytes, core_count
from databundle.execution.choice import Needs, choose
from databundle.execution.local import spread


@pytest.mark.parametrize("holds_gil", [False, True])
def test_results_keep_their_order_when_later_items_finish_first(holds_gil):
    def slow_at_first(number):
        time.sleep(0.02 if number % 5 == 0 else 0)
        return number * 2

    assert list(choose(3, Needs(holds_gil=holds_gil)).map(slow_at_first, range(20))) == list(range(0, 40, 2))


def test_reading_stays_a_bounded_number_of_bytes_ahead():
    drawn = []
    results = choose(2).map(str, (drawn.append(n) or n for n in range(1000)), weight=lambda _: 2 * batch_bytes())
    assert next(results) == "0"
    time.sleep(0.1)
    assert len(drawn) == 2
    results.close()


def test_a_reader_that_fails_does_so_after_the_results_before_it():
    def items():
        yield from range(3)
        raise ValueError("broken archive")

    seen = []
    with pytest.raises(ValueError, match="broken archive"):
        seen.extend(choose(2).map(str, items()))
    assert seen == ["0", "1", "2"]


def test_items_and_results_of_any_size_or_kind_reach_the_other_process(small_batches):
    items = [b"x" * size for size in (0, 400, 900, 1024, 50_000, 3)]
    assert list(choose(2, Needs(holds_gil=True)).map(lambda item: item * 2, items)) == [item * 2 for item in items]
    assert next(choose(2, Needs(holds_gil=True)).map(lambda call: lambda: call() + 1, [lambda: 1]))() == 2


def test_a_worker_does_nested_work_itself():
    def nested(_):
        return set(choose(2, Needs(holds_gil=True)).map(lambda _: os.getpid(), range(4))) == {os.getpid()}

    assert list(choose(2, Needs(holds_gil=True)).map(nested, [0])) == [True]


def test_a_killed_worker_raises():
    with pytest.raises(WorkerDiedError):
        list(choose(2, Needs(holds_gil=True)).map(lambda n: n == 3 and os.kill(os.getpid(), signal.SIGKILL), range(9)))


def test_spread_shares_one_item_among_the_workers():
    both = threading.Barrier(2, timeout=10)
    assert [sorted(r) for r in choose(2).map(lambda _: list(spread(lambda _: both.wait(), "ab")), [0])] == [[0, 1]]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no CPU affinity here")
def test_the_default_worker_count_follows_cpu_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert core_count() == 1
    finally:
        os.sched_setaffinity(0, allowed)


def test_credentials_leave_urls_and_globs_stay():
    text = "open s3://key:secret@bucket/a and https://host/b.gz?Signature=secret or s3://bucket/part-?.gz"
    assert redact(text) == "open s3://bucket/a and https://host/b.gz or s3://bucket/part-?.gz"


@pytest.mark.parametrize(("text", "count"), [("5000", 5000), ("100M", 10**8), ("1.5b", 15 * 10**8), (1e9, 10**9)])
def test_counts(text, count):
    assert parse_count(text, "--size") == count


@pytest.mark.parametrize("text", ["0", "-1", "1.5", "100MB", "many", ""])
def test_bad_counts(text):
    with pytest.raises(UsageError, match="--size"):
        parse_count(text, "--size")
