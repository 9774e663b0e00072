"""The cores and the memory that a container or Slurm allows this process. No limit is infinity."""

import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_PROCESS = Path("/proc/self")


class Allowance(NamedTuple):
    cores: float
    memory: float  # In bytes.


def allowance() -> Allowance:
    """The tasks of a Slurm step that share a node each get their share of it."""
    group, tasks = _of_control_groups(_PROCESS), _tasks_on_node()
    cores = min(_slurm("CPUS_PER_TASK"), _slurm("CPUS_ON_NODE") / tasks)
    shared = min(group.memory, _slurm("MEM_PER_NODE") * 2**20, _physical_memory())
    memory = min(shared / tasks, _slurm("MEM_PER_CPU") * 2**20 * cores)
    return Allowance(min(group.cores, cores if cores == math.inf else math.floor(cores)), memory)


def _limit(text: str) -> float:
    """No limit is spelled "max", "-1", "0" or not at all."""
    return (int(text) or math.inf) if text.isdecimal() else math.inf


def _slurm(name: str) -> float:
    return _limit(os.environ.get(f"SLURM_{name}", ""))


def _tasks_on_node() -> int:
    """From a list such as "2(x3),1". A batch script is in no step, and has its node's allocation to itself."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    node = os.environ.get("SLURM_NODEID", "")
    return max(1, counts[int(node)] if node.isdecimal() and int(node) < len(counts) else max(counts, default=1))


def _physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@functools.cache
def _of_control_groups(process: Path) -> Allowance:
    cores = memory = math.inf
    for group in _control_groups(process):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        quota, period = quota or _read(group / "cpu.cfs_quota_us"), period or _read(group / "cpu.cfs_period_us")
        if max(_limit(quota), _limit(period)) < math.inf:
            cores = min(cores, math.ceil(_limit(quota) / _limit(period)))
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            memory = min(memory, _limit(_read(group / name)))
    return Allowance(cores, memory)


def _control_groups(process: Path) -> Iterator[Path]:
    """The folders of the process's groups, of version 1 and 2, and those above them, whose limits bind too."""
    memberships = re.findall(r"^\d+:([^:\n]*):(.*)$", _read(process / "cgroup"), re.MULTILINE)
    mounts = re.findall(r"^(?:\S+ ){3}(\S+) (\S+) .* - cgroup(2?) \S+ (\S+)$", _read(process / "mountinfo"), re.M)
    for root, mount_point, unified, options in mounts:
        wanted = {""} if unified else {"cpu", "memory"} & set(options.split(","))
        for controllers, path in memberships:
            if wanted & set(controllers.split(",")):
                # A container sees only its own part of the tree.
                own, top = Path(path), _unescaped(root)
                inside = own.relative_to(top) if own.is_relative_to(top) and ".." not in own.parts else Path()
                yield from (_unescaped(mount_point) / each for each in (inside, *inside.parents))


def _unescaped(field: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field))


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
