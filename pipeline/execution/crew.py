"""Forked processes that read, work and write, while their parent only passes on where things lie.

Each lane has a reader, which draws tasks into slots of shared memory, and a porter, which writes results from there
to a file. The workers serve all the lanes.
"""

from __future__ import annotations

import contextlib
import os
import pickle
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from databundle.base import storage
from databundle.base.memory import release_freed
from databundle.base.settings import batch_bytes, huge_bytes
from databundle.execution.arena import Arena
from databundle.execution.executor import Lane, Result, Source, Task, Weight
from databundle.execution.local import Threads
from databundle.execution.processes import ProcessPool

_SLOT_BATCHES = 4
_SLOT_MARGIN = 1 << 20
_SLOTS_FOR_EACH_LANE = 2  # One that is being filled and one that is being written, beside those of the workers.


class Crew(Threads):
    """For work whose results are small or go to a file. A huge task stays here, where `spread` can share it out."""

    def __init__(self, threads: int, children: int) -> None:
        super().__init__(threads)
        self._children = children

    def _start(
        self, function: Callable[[Any], Any], most: int, stack: contextlib.ExitStack
    ) -> tuple[Callable[[list[Any], int], Any], ProcessPool]:
        children = ProcessPool(function, min(self._children, most))
        return lambda boxed, _: children.call(boxed.pop()), children

    @contextlib.contextmanager
    def lanes(
        self, function: Callable[[Task], Result], source: Source[Task], weight: Weight[Task], most: int
    ) -> Iterator[list[Lane[Result]]]:
        count = max(1, min(most, self._children))
        arena = Arena(
            self._children + self._children // 2 + _SLOTS_FOR_EACH_LANE * count,
            _SLOT_BATCHES * batch_bytes() + _SLOT_MARGIN,
        )
        with contextlib.ExitStack() as stack:
            stack.callback(arena.close)

            def forked(served: Callable[[Any], Any], size: int = 1) -> ProcessPool:
                pools.append(pool := ProcessPool(served, size))
                stack.callback(pool.kill)
                return pool

            pools: list[ProcessPool] = []
            lanes: list[Lane[Result]] = []
            forked(partial(_work, arena, function), self._children)
            for _ in range(count):
                overflow = stack.enter_context(open(os.memfd_create("huge task"), "w+b"))
                own = forked(_Reader(arena, source, weight, overflow)), forked(partial(_carry, arena))
                lanes.append(_Lane(self._workers, function, arena, overflow, pools, *own))
            yield lanes


class _Drawn(NamedTuple):
    """A task in a slot, or with no slot, in the parent."""

    slot: int | None
    weight: int
    box: list[Any]


class _Reader:
    """In its own process. It is given a key to begin with and a slot to fill, and gives None at the key's end."""

    def __init__(self, arena: Arena, source: Source[Any], weight: Weight[Any], overflow: Any) -> None:
        self._arena = arena
        self._source = source
        self._weight = weight
        self._overflow = overflow
        self._tasks: Iterator[Any] = iter(())

    def __call__(self, order: tuple[list[Any], int]) -> _Drawn | None:
        keys, slot = order
        for key in keys:
            self._tasks = iter(self._source(key))
        if not (box := [task for _, task in zip([0], self._tasks, strict=False)]):
            return None
        if not (weight := self._weight(*box)):
            return _Drawn(None, 0, box)
        if weight <= huge_bytes() and self._arena.put(slot, *box):
            return _Drawn(slot, weight, [])
        self._overflow.seek(0)
        pickle.dump(box.pop(), self._overflow, protocol=5)
        self._overflow.flush()
        release_freed()
        return _Drawn(None, weight, [])


def _work(arena: Arena, function: Callable[[Any], Any], slot: int) -> Any:
    return arena.stow(slot, function(arena.get(slot)))


def _carry(arena: Arena, order: tuple[str, int, tuple[int | str, int, int] | None]) -> None:
    """Writes from a place in a slot or in a file. With none, it gives back the file's pages that are on the disk."""
    path, offset, place = order
    with open(path, "r+b") as file:
        if place:
            source, start, stop = place
            file.seek(offset)
            file.write(
                storage.read(source, start, stop) if isinstance(source, str) else arena.part(source, start, stop)
            )
            file.flush()
        with contextlib.suppress(OSError):  # Starts the writing to disk here, so that a later fsync only waits for it.
            os.posix_fadvise(file.fileno(), offset, 0, os.POSIX_FADV_DONTNEED)


class _Lane(Lane[Result]):
    def __init__(
        self,
        threads: int,
        function: Callable[[Any], Result],
        arena: Arena,
        overflow: Any,
        pools: list[ProcessPool],
        reader: ProcessPool,
        porter: ProcessPool,
    ) -> None:
        self._threads = threads
        self._function = function
        self._arena = arena
        self._overflow = overflow
        self._pools = pools
        self._workers, self._reader, self._porter = pools[0], reader, porter

    def results(self, keys: Iterable[Any], meanwhile: Callable[[], Any] | None = None) -> Generator[Result, None, None]:
        threads = Threads(self._threads, helpers=self._workers)
        done = threads.map(self._run, self._drawn(keys), weight=lambda drawn: drawn.weight, meanwhile=meanwhile)
        try:
            for slot, result in done:
                yield result
                if slot is not None:
                    self._arena.free(slot)
        except BaseException:
            self.abandon()
            done.close()
            raise

    def _drawn(self, keys: Iterable[Any]) -> Iterator[_Drawn]:
        for key in keys:
            first = [key]
            while True:
                slot = self._arena.take()
                drawn: _Drawn | None = self._reader.call((first, slot))
                if drawn is None or drawn.slot is None:
                    self._arena.free(slot)
                if drawn is None:
                    break
                if drawn.slot is None and not drawn.box:
                    self._overflow.seek(0)
                    drawn.box.append(pickle.load(self._overflow))
                    self._overflow.truncate(0)
                first = []
                yield drawn

    def _run(self, drawn: _Drawn) -> tuple[int | None, Result]:
        if drawn.slot is None:
            return None, self._function(drawn.box.pop())
        return drawn.slot, self._arena.view(drawn.slot, self._workers.call(drawn.slot))

    def write(self, path: str, offset: int, data: memoryview) -> bool:
        if place := self._arena.find(data):
            self._porter.call((path, offset, place))
        return place is not None

    def copy(self, path: str, offset: int, source: str, start: int, size: int) -> bool:
        self._porter.call((path, offset, (source, start, start + size)))
        return True

    def uncache(self, path: str) -> bool:
        self._porter.call((path, 0, None))
        return True

    def abandon(self) -> None:
        self._arena.close()
        for pool in self._pools:
            pool.stop()
