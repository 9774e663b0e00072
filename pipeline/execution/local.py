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
from operator import length_hint
from typing import Any, Generic, TypeVar

from databundle.base.settings import batch_bytes
from databundle.execution.executor import Executor, Result, Task
from databundle.execution.processes import ProcessPool
from databundle.execution.seeding import Seeds

Item = TypeVar("Item")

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


class InCaller(Executor):
    def map(
        self,
        function: Callable[[Task], Result],
        tasks: Iterable[Task],
        *,
        weight: Callable[[Task], int] | None = None,
        meanwhile: Callable[[], Any] | None = None,
    ) -> Generator[Result, None, None]:
        if meanwhile:
            meanwhile()
        yield from (function(task) for task in tasks)  # `map` would take a user's StopIteration for the end.


_Run = Callable[[list[Any], int], Any]  # Takes a task out of its box, which a thread pool would keep, and its number.


class Threads(Executor):
    """A thread of its own draws the tasks.

    `helpers` are processes that stand by for what `spread` gives them, or True to fork some.
    """

    def __init__(self, workers: int, *, helpers: ProcessPool | bool = False) -> None:
        self._workers = workers
        self._helpers = helpers

    def map(
        self,
        function: Callable[[Task], Result],
        tasks: Iterable[Task],
        *,
        weight: Callable[[Task], int] | None = None,
        meanwhile: Callable[[], Any] | None = None,
    ) -> Generator[Result, None, None]:
        workers, weight = self._workers, weight or (lambda _: batch_bytes())
        with contextlib.ExitStack() as stack:
            # Children are forked before any of our threads start, so that they inherit no held lock.
            run, children = self._start(function, length_hint(tasks, workers), stack)
            lent = self._helpers if isinstance(self._helpers, ProcessPool) else None
            helpers = _Helpers(workers, ThreadPoolExecutor(workers), lent or children)
            threads = ThreadPoolExecutor(workers, initializer=setattr, initargs=(_running, "helpers", helpers))
            stack.callback(threads.shutdown, cancel_futures=True)
            stack.callback(helpers.threads.shutdown, cancel_futures=True)
            if children:
                stack.callback(children.kill)
            budget, numbers = _BATCHES_AHEAD_PER_WORKER * workers * batch_bytes(), itertools.count()
            feeder = _Feeder(lambda task: threads.submit(run, [task], next(numbers)), tasks, weight, budget, workers)
            stack.callback(feeder.stop)
            if meanwhile:
                meanwhile()
            yield from feeder.results()

    def _start(
        self, function: Callable[[Any], Any], most: int, stack: contextlib.ExitStack
    ) -> tuple[_Run, ProcessPool | None]:
        children = ProcessPool(function, self._workers) if self._helpers is True else None
        return lambda boxed, _: function(boxed.pop()), children


class Processes(Threads):
    """For Python that holds the GIL: each thread hands its tasks to a forked child, with random seeds of their own."""

    def _start(
        self, function: Callable[[Any], Any], most: int, stack: contextlib.ExitStack
    ) -> tuple[_Run, ProcessPool]:
        seeds = stack.enter_context(contextlib.closing(Seeds()))
        children = ProcessPool(lambda numbered: seeds.call(function, *numbered), min(self._workers, most))

        def run(boxed: list[Any], number: int) -> Any:
            result, used = children.call((boxed.pop(), number))
            seeds.used.update(used)
            return result

        return run, children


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
