"""Runs work on this machine's cores and hands the results back in order."""

import contextlib
import itertools
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from databundle.base.settings import batch_bytes, huge_bytes
from databundle.execution.processes import ProcessPool, may_have_children
from databundle.execution.seeding import Seeds

Item = TypeVar("Item")
Result = TypeVar("Result")

_BATCHES_AHEAD_PER_WORKER = 2


@dataclass(frozen=True)
class _Helpers:
    """The cores that a running stage may share its work with."""

    count: int
    threads: ThreadPoolExecutor
    processes: ProcessPool | None


_running = threading.local()
os.register_at_fork(after_in_child=lambda: vars(_running).clear())  # A child has none of those threads.


def spread(function: Callable[[Item], Result], items: Iterable[Item], *, holds_gil: bool = False) -> Iterator[Result]:
    """`map` for use inside a stage: it shares one huge document, or slow Python, among the run's cores.

    With `holds_gil`, the function and items are pickled to child processes. Outside a parallel run it is plain `map`.
    """
    helpers: _Helpers | None = getattr(_running, "helpers", None)
    if helpers is None:
        yield from (function(item) for item in items)
        return
    pending: deque[Future[Result]] = deque()
    for item in items:
        if holds_gil and helpers.processes:
            pending.append(helpers.threads.submit(helpers.processes.call, item, function))
        else:
            pending.append(helpers.threads.submit(function, item))
        if len(pending) > 2 * helpers.count:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def ordered_map(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    workers: int,
    *,
    weight: Callable[[Item], int] = lambda _: batch_bytes(),
    holds_gil: bool = False,
    spreads_python: bool = False,
    prefers_processes: bool = False,
    meanwhile: Callable[[], Any] = lambda: None,
) -> Generator[Result, None, None]:
    """`map` on `workers` threads, or on processes if the function holds the GIL. One worker runs in the caller.

    With `prefers_processes`, only huge items stay on threads, where `spread` can share them out.
    A thread of its own draws the items, as far ahead as their weight in bytes allows. The caller runs
    `meanwhile` while the workers start.
    """
    if workers <= 1 or (holds_gil and not may_have_children()):
        meanwhile()
        yield from (function(item) for item in items)  # `map` would take a user's StopIteration for the end.
        return
    with contextlib.ExitStack() as stack:
        # Children are forked before any of our threads start, so that they inherit no held lock.
        forks = (holds_gil or spreads_python or prefers_processes) and may_have_children()
        seeds = stack.enter_context(contextlib.closing(Seeds())) if holds_gil else None
        served = (lambda task: seeds.call(function, *task)) if seeds else function
        children = ProcessPool(served, workers) if forks else None

        def run(boxed: list[Item], number: int) -> Any:
            """The box lets go of the item, which the executor would keep until the result is there."""
            if children and seeds:
                result, used = children.call((boxed.pop(), number))
                seeds.used.update(used)
                return result
            if children and prefers_processes and 0 < weight(*boxed) <= huge_bytes():
                return children.call(boxed.pop())
            return function(boxed.pop())

        helpers = _Helpers(workers, ThreadPoolExecutor(workers), children)
        threads = ThreadPoolExecutor(workers, initializer=setattr, initargs=(_running, "helpers", helpers))
        stack.callback(threads.shutdown, cancel_futures=True)
        stack.callback(helpers.threads.shutdown, cancel_futures=True)
        if children:
            stack.callback(children.kill)
        budget = _BATCHES_AHEAD_PER_WORKER * workers * batch_bytes()
        numbers = itertools.count()
        feeder = _Feeder(lambda item: threads.submit(run, [item], next(numbers)), items, weight, budget, workers)
        stack.callback(feeder.stop)
        meanwhile()
        yield from feeder.results()


class _Feeder(Generic[Item, Result]):
    """Submits items from a thread of its own, so that reading and decompression overlap all the rest."""

    def __init__(
        self,
        submit: Callable[[Item], Future[Result]],
        items: Iterable[Item],
        weight: Callable[[Item], int],
        budget: int,
        workers: int,
    ) -> None:
        self._submitted: queue.SimpleQueue[tuple[Future[Result], int] | None] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._room = budget
        self._least_weight = budget // (16 * workers) + 1  # Weightless items must not pile up either.
        self._stopped = False
        threading.Thread(target=self._feed, args=(submit, items, weight), daemon=True).start()

    def _feed(self, submit: Callable[[Item], Future[Result]], items: Iterable[Item], weight: Any) -> None:
        try:
            for item in items:
                size = max(weight(item), self._least_weight)
                with self._changed:
                    self._room -= size
                    self._submitted.put((submit(item), size))
                    del item
                    self._changed.wait_for(lambda: self._room > 0 or self._stopped)
                    if self._stopped:
                        return
        except BaseException as error:  # It surfaces in the caller, after the results that came before it.
            failed: Future[Result] = Future()
            failed.set_exception(error)
            self._submitted.put((failed, 0))
        self._submitted.put(None)

    def results(self) -> Iterator[Result]:
        while entry := self._submitted.get():
            yield entry[0].result()
            with self._changed:
                self._room += entry[1]
                self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()
