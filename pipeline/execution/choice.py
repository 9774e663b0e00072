"""The one place that decides where work runs."""

import sys
from typing import NamedTuple

from databundle.base.settings import batch_bytes, core_count
from databundle.execution.executor import Executor
from databundle.execution.local import InCaller, Processes, Threads
from databundle.execution.processes import may_have_children

# A child takes half a second to build its own engine, and cannot share out a batch as threads do.
_LEAST_BYTES_TO_FORK = 32 << 20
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
    if not (needs.holds_gil or needs.spreads_python or _is_worth_forking(workers, needs)):
        return Threads(workers)
    if not may_have_children():
        return InCaller() if needs.holds_gil else Threads(workers)
    if needs.holds_gil or _is_worth_forking(workers, needs):
        return Processes(workers, runs_python=needs.holds_gil)
    return Threads(workers, forks_helpers=True)


def _is_worth_forking(workers: int, needs: Needs) -> bool:
    """On macOS, a forked child may crash."""
    enough = max(_LEAST_BYTES_TO_FORK, _LEAST_BATCHES_PER_CHILD * workers * batch_bytes())
    return needs.bytes_to_small_results >= enough and not needs.callers_process and sys.platform == "linux"
