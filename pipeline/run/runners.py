"""The two ways to do a run's heavy steps, writing parts and assembling pairs: here, or on a Ray cluster."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Protocol

from databundle.base import storage
from databundle.base.addresses import is_remote, redact
from databundle.base.errors import UsageError
from databundle.base.settings import core_count, partition_bytes
from databundle.base.terminal import log
from databundle.execution.local import ordered_map
from databundle.execution.ray_cluster import Cluster, connect
from databundle.recipe.partition import Origin, Partition
from databundle.recipe.stream import Stream
from databundle.run.assembly import PairPlan, assemble
from databundle.run.parts import Part, Parts, PartWriter
from databundle.store.commit import Staged

Advance = Callable[[int], Any]


class Runner(Protocol):
    def check_access(self, output_file: str, input_files: Iterable[str]) -> None: ...

    def write_parts(
        self, parts: Parts, stream: Stream, keys: int, starts: Mapping[int, int], earlier: list[Part], advance: Advance
    ) -> None: ...

    def assemble(self, plans: Iterable[PairPlan], *, sharded: bool) -> Iterator[Staged]: ...


class LocalRunner:
    def __init__(self, workers: int | None, name: str) -> None:
        self._workers = workers
        self._name = name

    def check_access(self, output_file: str, input_files: Iterable[str]) -> None:
        """This machine has just listed the one and written the other."""

    def write_parts(
        self, parts: Parts, stream: Stream, keys: int, starts: Mapping[int, int], earlier: list[Part], advance: Advance
    ) -> None:
        PartWriter(parts, stream, keys, self._name).write(starts, self._workers, earlier, advance)

    def assemble(self, plans: Iterable[PairPlan], *, sharded: bool) -> Iterator[Staged]:
        if not sharded:  # Its plan may be larger than memory, so it is drawn while the pair is written.
            return map(assemble, plans)
        workers = core_count() if self._workers is None else self._workers
        return ordered_map(assemble, map(PairPlan.detached, plans), workers, weight=PairPlan.nbytes)


class RayRunner:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def check_access(self, output_file: str, input_files: Iterable[str]) -> None:
        local_inputs = [name for name in input_files if name.startswith("/") and storage.exists(name)]
        for node, missing in self._cluster.on_every_node(_missing, [output_file, *local_inputs]):
            if missing:
                what = "the output folder" if missing == output_file else f"the input {missing}"
                where = "has no access to" if is_remote(missing) else "cannot see"
                raise UsageError(
                    redact(f"The Ray node {node} {where} {what} (it looked for {missing}). ")
                    + "Use a file system that all nodes share, or a bucket."
                )

    def write_parts(
        self, parts: Parts, stream: Stream, keys: int, starts: Mapping[int, int], earlier: list[Part], advance: Advance
    ) -> None:
        sizes = {number: stream.partitions[number].stored_bytes for number in starts}
        if unsplit := sum(size > 2 * partition_bytes() for size in sizes.values()):
            log.info("%d input file(s) cannot be entered in the middle, so each is read on one node.", unsplit)
        for part in earlier:
            sizes[part.partition] = sizes.get(part.partition, 0) - part.stored_bytes
        # Each task gets its own partition; the stages, with their tokenizer, are sent once.
        bare = replace(stream, partitions=(), origin=Origin(max_errors=stream.origin.max_errors))
        total = sum(sizes[number] for number in starts) or 1
        cores = {number: self._cluster.cores_for(sizes[number] / total) for number in starts}
        tasks = (
            ((number, stream.partitions[number], starts[number], cores[number]), cores[number]) for number in starts
        )
        skipped = sum(len(part.bad) for part in earlier)
        for number, bad in self._cluster.run(_write_partition, (parts, bare, keys), tasks):
            advance(sizes[number])
            if (skipped := skipped + bad) > stream.origin.max_errors:
                return  # The caller finds the record that was one too many.

    def assemble(self, plans: Iterable[PairPlan], *, sharded: bool) -> Iterator[Staged]:
        return self._cluster.run(_assemble, None, ((plan.detached(), 1) for plan in plans))


@contextlib.contextmanager
def open_runner(executor: str, ray_address: str | None, workers: int | None, name: str) -> Iterator[Runner]:
    if executor == "local":
        yield LocalRunner(workers, name)
        return
    with connect(ray_address, workers) as cluster:
        yield RayRunner(cluster)


def _missing(addresses: list[str]) -> str | None:
    return next((address for address in addresses if not storage.exists(address)), None)


def _write_partition(shared: tuple[Parts, Stream, int], task: tuple[int, Partition, int, int]) -> tuple[int, int]:
    (parts, stream, keys), (number, partition, start, cores) = shared, task
    partitions: Any = {number: partition}  # `Stream.run` only looks up the numbers that it is given.
    return number, PartWriter(parts, replace(stream, partitions=partitions), keys).write({number: start}, cores)


def _assemble(_: None, plan: PairPlan) -> Staged:
    return assemble(plan)
