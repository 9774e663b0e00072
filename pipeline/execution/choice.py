"""The one place that decides where work runs."""

import sys
from typing import NamedTuple

from databundle.base.settings import batch_bytes, core_count
from databundle.execution.crew import Crew
from databundle.execution.executor import Executor
from databundle.execution.local import InCaller, Processes, Threads
from databundle.execution.processes import may_have_children

# A child takes half a second to build its own engine, and cannot share out a batch as threads do. Less input
# would occupy under four children, and so many threads do as well.
_LEAST_BYTES_TO_FORK = 64 << 20
_LEAST_BATCHES_PER_CHILD = 2


class Needs(NamedTuple):
    holds_gil: bool = False
    spreads_python: bool = False  # It calls `spread(..., holds_gil=True)`.
    callers_process: bool = False  # A user's function, whose side effects are expected here.
    bytes_to_small_results: int = 0  # The size of the input, if the results are cheap to send between processes.


def choose(workers: int | None, needs: Needs | None = None, cluster: Executor | None = None) -> Executor:
    """`workers` is by default every core that this process may use."""
    workers, needs = core_count() if workers is None else workers, needs or Needs()
    if cluster:
        return cluster
    if workers <= 1:
        return InCaller()
    if needs.holds_gil:
        return Processes(workers) if may_have_children() else InCaller()
    if (children := min(workers, _children_worth_forking(needs))) > 1 and may_have_children():
        return Crew(workers, children)
    return Threads(workers, helpers=needs.spreads_python and may_have_children())


def _children_worth_forking(needs: Needs) -> int:
    """On macOS, a forked child may crash."""
    size = needs.bytes_to_small_results
    if size < _LEAST_BYTES_TO_FORK or needs.callers_process or sys.platform != "linux":
        return 0
    return size // (_LEAST_BATCHES_PER_CHILD * batch_bytes())
