"""The wall time, CPU time and peak memory of a command with all its child processes."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

Command = Sequence[object]


class CaseError(Exception):
    """A program failed, or its output is wrong."""


class Memory(NamedTuple):
    """In megabytes."""

    total: float = 0
    unmapped: float = 0  # Without mapped files, which the kernel can drop at will.

    def peak(self, other: "Memory") -> "Memory":
        return Memory(*map(max, self, other))


class Cpu(NamedTuple):
    """In seconds."""

    parent: float  # All its threads, and none of its children.
    tree: float


class Cost(NamedTuple):
    seconds: float
    cpu: Cpu
    memory: Memory
    printed: str
    refused: bool


def tree_memory(root: int) -> Memory:
    total = mapped = 0
    with contextlib.suppress(psutil.Error):
        for pid in [root, *(child.pid for child in psutil.Process(root).children(recursive=True))]:
            with contextlib.suppress(OSError, KeyError):
                sizes = dict(re.findall(r"(\w+): +(\d+) kB", Path(f"/proc/{pid}/smaps_rollup").read_text()))
                total, mapped = total + int(sizes["Pss"]), mapped + int(sizes["Pss_File"])
    return Memory(total * 1024 / 1e6, (total - mapped) * 1024 / 1e6)


@contextlib.contextmanager
def started(command: Command, environment: Mapping[str, str], **options: Any) -> Iterator[subprocess.Popen[str]]:
    """Run a command in a process group of its own, and kill what is left of that on leaving."""
    words = list(map(str, command))
    with subprocess.Popen(words, env={**os.environ, **environment}, text=True, process_group=0, **options) as child:
        try:
            yield child
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def measure(
    command: Command, folder: Path, environment: Mapping[str, str], interval: float, may_refuse: bool = False
) -> Cost:
    """Memory is sampled every `interval` seconds. A sample walks the page tables, so many of them slow a run."""
    peak, finished = Memory(), threading.Event()

    def sample(pid: int) -> None:
        nonlocal peak
        while not finished.wait(interval):
            peak = peak.peak(tree_memory(pid))

    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+", errors="replace") as err:
        start = time.perf_counter()
        with started(command, environment, cwd=folder, stdin=subprocess.DEVNULL, stdout=out, stderr=err) as child:
            threading.Thread(target=sample, args=(child.pid,), daemon=True).start()
            os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)  # Its own times can be read until it is reaped.
            seconds = time.perf_counter() - start
            times = psutil.Process(child.pid).cpu_times()
            own = times.user + times.system
            cpu = Cpu(own, own + times.children_user + times.children_system)
            child.wait()
            finished.set()
        out.seek(0)
        err.seek(0)
        errors = err.read()
        refused = may_refuse and child.returncode in (1, 2) and not re.search("Traceback|panicked", errors)
        if child.returncode and not refused:
            shown = shlex.join(map(str, command))
            raise CaseError(f"`{shown}` ended with status {child.returncode}:\n\n```\n{errors[-2000:]}\n```")
        return Cost(seconds, cpu, peak, out.read(), refused)
