"""Runs tasks on a Ray cluster, which schedules them and repeats those whose worker or node is lost."""

import contextlib
import functools
import logging
import os
import site
import socket
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from databundle.base.errors import UnavailableError, UsageError, WorkerDiedError, require
from databundle.base.flags import in_command, spelling
from databundle.base.memory import keep_freed
from databundle.base.settings import batch_bytes, cache_folder, core_count, unusable_cache
from databundle.execution import failures
from databundle.execution.executor import Executor, Result, Task

_RETRIES = 5
_TASKS_AHEAD_PER_CORE = 2
_CONNECT_SECONDS = 5
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}


class Cluster(Executor):
    def __init__(self, ray: Any, environment: Mapping[str, str] | None = None) -> None:
        self._ray = ray
        # Checkpoints count batches, so every worker must cut them alike.
        self._setting = {"DATABUNDLE_BATCH_BYTES": str(batch_bytes()), **(environment or {})}, in_command()
        self._cores = [int(node["Resources"]["CPU"]) for node in self._nodes()] or [1]
        self._call = ray.remote(max_retries=_RETRIES)(_call)

    def _nodes(self) -> list[dict[str, Any]]:
        return [node for node in self._ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]

    def cores_for(self, share: float) -> int:
        """The cores for a task that is this share of all the work: few large tasks must not leave a node idle."""
        return max(1, min(int(share * sum(self._cores)), *self._cores))

    def on_every_node(self, function: Callable[[Task], Result], task: Task) -> list[tuple[str, Result]]:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        nodes = self._nodes()
        calls = [
            self._call.options(
                num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)
            )
            for node in nodes
        ]
        pending = [call.remote(function, self._setting, task) for call in calls]
        return [(node["NodeManagerHostname"], self._result(ref)) for node, ref in zip(nodes, pending, strict=True)]

    def map(
        self,
        function: Callable[[Task], Result],
        tasks: Iterable[Task],
        *,
        weight: Callable[[Task], int] | None = None,
        meanwhile: Callable[[], Any] | None = None,
        cores: Callable[[Task], int] = lambda _: 1,
    ) -> Generator[Result, None, None]:
        """The cluster's cores bound how far ahead it draws. `cores` is how many a task needs."""
        ray, remaining, sent = self._ray, iter(tasks), self._ray.put(function)
        if meanwhile:
            meanwhile()
        ordered: list[Any] = []
        running: list[Any] = []
        try:
            while True:
                room = _TASKS_AHEAD_PER_CORE * int(ray.cluster_resources().get("CPU", 1)) + 1 - len(running)
                for task in islice(remaining, max(room, 0)):
                    running.append(self._call.options(num_cpus=cores(task)).remote(sent, self._setting, task))
                    ordered.append(running[-1])
                if not ordered:
                    return
                running = ray.wait(running)[1]
                unfinished = set(running)
                while ordered and ordered[0] not in unfinished:
                    yield self._result(ordered.pop(0))
        finally:
            # Nothing may go on writing after the run has ended.
            for reference in running:
                ray.cancel(reference, force=True)
            if running:
                ray.wait(running, num_returns=len(running), timeout=30)

    def _result(self, reference: Any) -> Any:
        errors = self._ray.exceptions
        try:
            result, error = self._ray.get(reference)
        except errors.RayTaskError as failure:
            raise UsageError(
                f"A Ray worker could not load its task: {failure.cause}. Install the same databundle on every node."
            ) from failure
        except errors.RayError as failure:
            raise WorkerDiedError(
                f"A Ray worker or its node died, and Ray gave up on the task ({type(failure).__name__}). "
                "It may have run out of memory; Ray's logs say more. Run the same command to carry on."
            ) from failure
        if error is not None:
            raise failures.unpacked(error)
        return result


_tune_worker = functools.cache(keep_freed)


def _call(
    function: Callable[[Any], Any], setting: tuple[Mapping[str, str], bool], task: Any
) -> tuple[Any, bytes | None]:
    from ray.cloudpickle import CloudPickler

    environment, for_command = setting
    os.environ.update(environment)
    _tune_worker()
    with spelling(command=for_command):
        try:
            return function(task), None
        except Exception as error:  # As a value, it reaches the driver unwrapped, and is not tried again.
            return None, failures.packed(error, CloudPickler)


@contextlib.contextmanager
def connect(address: str | None, workers: int | None) -> Iterator[Cluster]:
    """Join a cluster, or with no address start a local one. A session that the caller has open is used as it is."""
    if address is None:
        # Read when Ray is imported. Without it, Ray swaps 127.0.0.1 for the machine's outward address.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    ray = require("ray", "ray")
    if ray.is_initialized():
        yield Cluster(ray)
        return
    try:
        yield _start(ray, workers) if address is None else _join(ray, address)
    finally:
        ray.shutdown()


def _start(ray: Any, workers: int | None) -> Cluster:
    # Even with usage statistics off, Ray's head asks the clouds' metadata services where it runs, unless its home
    # folder has a cluster description. So it gets a home with an empty one, and our tasks get the real one back.
    home = cache_folder() / "ray-home"
    try:
        home.mkdir(exist_ok=True)
        (home / "ray_bootstrap_config.yaml").write_text("{}")
    except OSError as error:
        raise unusable_cache(home.parent, error) from error
    real = {"HOME": str(Path.home())}
    user_packages = {"PYTHONUSERBASE": site.getuserbase()}
    os.environ.update(user_packages, HOME=str(home), RAY_USAGE_STATS_ENABLED="0", RAY_USAGE_STATS_REPORT_URL="")
    try:
        cores = workers or core_count()
        ray.init("local", num_cpus=cores, include_dashboard=False, _node_ip_address="127.0.0.1", **_QUIET)
    finally:
        os.environ.update(real)
    return Cluster(ray, real)


def _join(ray: Any, address: str) -> Cluster:
    try:
        if address != "auto":  # Ray itself would keep trying for many minutes.
            parts = urlsplit(address if "://" in address else f"//{address}")
            socket.create_connection((parts.hostname, parts.port or 6379), _CONNECT_SECONDS).close()
        ray.init(address, **_QUIET)
    except (OSError, ValueError) as error:
        raise UnavailableError(
            f"Cannot reach a Ray cluster at {address}: {error}. "
            "Start one with `ray start --head`, and pass the address that it prints to --ray-address."
        ) from error
    return Cluster(ray)
