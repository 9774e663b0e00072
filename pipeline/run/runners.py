"""A run's heavy steps, here or on a Ray cluster: deciding Scans, writing parts and assembling pairs."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import groupby
from operator import methodcaller
from typing import Any

from databundle.base import storage
from databundle.base.addresses import is_remote, redact
from databundle.base.errors import UsageError
from databundle.base.settings import partition_bytes
from databundle.base.terminal import log
from databundle.execution.choice import Needs, choose
from databundle.execution.executor import Executor
from databundle.execution.ray_cluster import Cluster, connect
from databundle.recipe.passes import Pass
from databundle.recipe.scans import Decision
from databundle.run.assembly import PairPlan, assemble
from databundle.run.part_writing import PartWriting
from databundle.run.parts import Part, Parts
from databundle.run.row_assembly import RowsPlan, assemble_rows
from databundle.store.commit import Staged
from databundle.store.lease import WHOLE_RUN

Advance = Callable[[int], Any]
Plan = PairPlan | RowsPlan


class Runner:
    """`name` is that of the token files, where this machine writes them."""

    def __init__(self, workers: int | None, name: str, cluster: Cluster | None) -> None:
        self._workers = workers
        self._name = name
        self._cluster = cluster

    def check_access(self, output_file: str, input_files: Iterable[str]) -> None:
        if self._cluster is None:  # This machine has just listed the one and written the other.
            return
        local_inputs = [name for name in input_files if name.startswith("/") and storage.exists(name)]
        for node, missing in self._cluster.on_every_node(_missing, [output_file, *local_inputs]):
            if missing:
                what = "the output folder" if missing == output_file else f"the input {missing}"
                where = "has no access to" if is_remote(missing) else "cannot see"
                raise UsageError(
                    redact(f"The Ray node {node} {where} {what} (it looked for {missing}). ")
                    + "Use a file system that all nodes share, or a bucket."
                )

    def check_earlier_keys(self, decision: Decision, folder: str) -> None:
        decision.check_earlier(folder, self._workers, self._cluster)

    def decide(self, decision: Decision, folder: str, advance: Advance) -> None:
        decision.take(folder, self._workers, self._cluster, advance)

    def write_parts(
        self, parts: Parts, flattened: Pass, keys: int, starts: Mapping[int, int], earlier: list[Part], advance: Advance
    ) -> None:
        if self._cluster is None:
            writing = PartWriting(parts, flattened, keys, self._name, earlier, advance)
            writing.write(starts, self._workers, whole=self._name == WHOLE_RUN)
            return
        sizes = {number: flattened.partitions[number].stored_bytes for number in starts}
        if unsplit := sum(size > 2 * partition_bytes() for size in sizes.values()):
            log.info("%d input file(s) cannot be entered in the middle, so each is read on one node.", unsplit)
        for part in earlier:
            sizes[part.partition] = sizes.get(part.partition, 0) - part.stored_bytes
        skipped = sum(len(part.bad) for part in earlier)
        for number, bad in flattened.on_cluster(self._cluster, partial(_write_parts, parts, keys), starts):
            advance(sizes[number])
            if (skipped := skipped + bad) > flattened.max_errors:
                return  # The caller finds the record that was one too many.

    def assemble(self, plans: Iterable[Plan], stored_bytes: int, *, sharded: bool) -> Iterator[Staged]:
        executor = choose(self._workers, Needs(bytes_to_small_results=stored_bytes), self._cluster)
        if sharded or self._cluster:
            return executor.map(_assemble, (plan.detached() for plan in plans), weight=methodcaller("nbytes"))
        return self._assemble_whole(plans, executor)

    def _assemble_whole(self, plans: Iterable[Plan], executor: Executor) -> Iterator[Staged]:
        """The plan of a whole split may be larger than memory, so it is drawn while the pair is written."""
        for is_ready, group in groupby(plans, lambda plan: isinstance(plan, PairPlan) and plan.ready is not None):
            if not is_ready:
                yield from (_assemble(plan, executor, choose(self._workers)) for plan in group)
                continue
            ready = list(group)  # A forked worker inherits them undrawn.
            yield from executor.map(partial(_assemble_one_of, ready), range(len(ready)))


@contextlib.contextmanager
def open_runner(executor: str, ray_address: str | None, workers: int | None, name: str) -> Iterator[Runner]:
    with connect(ray_address, workers) if executor == "ray" else contextlib.nullcontext() as cluster:
        yield Runner(workers, name, cluster)


def _assemble(plan: Plan, executor: Executor | None = None, threads: Executor | None = None) -> Staged:
    """Arrow encodes rows without the GIL, and they would be costly to send between processes."""
    return assemble(plan, executor) if isinstance(plan, PairPlan) else assemble_rows(plan, threads)


def _assemble_one_of(plans: list[Plan], number: int) -> Staged:
    return _assemble(plans[number])


def _missing(addresses: list[str]) -> str | None:
    return next((address for address in addresses if not storage.exists(address)), None)


def _write_parts(parts: Parts, keys: int, flattened: Pass, starts: Mapping[int, int], workers: int) -> int:
    return PartWriting(parts, flattened, keys).write(starts, workers)
