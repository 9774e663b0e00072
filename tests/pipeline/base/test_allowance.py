"""The default number of workers, on made-up machines of 64 cores."""

import os

import pytest

from databundle.base import allowance
from databundle.base.settings import core_count

GB = 10**9


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(allowance, "_physical_memory", lambda: 256 * GB)
    monkeypatch.setattr(allowance, "_PROCESS", tmp_path)


V2, V1 = "cgroup2 cgroup2 rw", "cgroup cgroup rw,cpu,cpuacct,memory"
IN_V1 = "3:cpuset:/other\n2:cpu,cpuacct,memory:/a/b"


@pytest.mark.parametrize(
    ("kind", "root", "membership", "files", "cores"),
    [
        (V2, "/", "0::/a/b", {"a/b/cpu.max": "max 100000", "a/b/memory.max": "max"}, 64),
        (V2, "/", "0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "125000 50000"}, 3),
        (V2, "/", "0::/a/b", {"a/memory.max": 2 * GB, "other/memory.max": 1}, 5),
        (V2, "/", "0::/", {"memory.high": GB // 10}, 1),
        (V2, "/", "0::/../a", {"cpu.max": "400000 100000", "../a/cpu.max": "1 1"}, 4),
        (V1, "/", IN_V1, {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100, "memory.limit_in_bytes": 2**63}, 64),
        (V1, "/", IN_V1, {"a/cpu.cfs_quota_us": 600, "a/cpu.cfs_period_us": 100, "other/memory.limit_in_bytes": 1}, 6),
        (V1, "/a", IN_V1, {"b/memory.limit_in_bytes": 4 * GB}, 10),
    ],
)
def test_control_groups(tmp_path, kind, root, membership, files, cores):
    (tmp_path / "cgroup").write_text(membership + "\n")
    (tmp_path / "mountinfo").write_text(f"33 32 0:30 {root} {tmp_path}/the\\040groups rw shared:9 - {kind}\n")
    for name, content in files.items():
        (path := tmp_path / "the groups" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")
    assert core_count() == cores


@pytest.mark.parametrize(
    ("variables", "cores"),
    [
        ("", 64),
        ("CPUS_PER_TASK=8 CPUS_ON_NODE=32", 8),
        ("CPUS_PER_TASK=128", 64),
        ("CPUS_ON_NODE=32 TASKS_PER_NODE=32", 32),
        ("CPUS_ON_NODE=32 STEP_TASKS_PER_NODE=3(x2),2 NODEID=1", 10),
        ("CPUS_ON_NODE=32 STEP_TASKS_PER_NODE=3(x2),2 NODEID=2", 16),
        ("CPUS_ON_NODE=2 STEP_TASKS_PER_NODE=4", 1),
        ("CPUS_PER_TASK=16 MEM_PER_NODE=8000 STEP_TASKS_PER_NODE=4 NODEID=0", 5),
        ("CPUS_PER_TASK=16 MEM_PER_CPU=100", 4),
        ("CPUS_PER_TASK=16 MEM_PER_NODE=0", 16),
        ("CPUS_PER_TASK=many MEM_PER_CPU=100 STEP_TASKS_PER_NODE=? NODEID=7", 64),
    ],
)
def test_slurm(monkeypatch, variables, cores):
    for variable in variables.split():
        monkeypatch.setenv(*f"SLURM_{variable}".split("="))
    assert core_count() == cores


def test_a_machine_with_little_memory(monkeypatch):
    monkeypatch.setattr(allowance, "_physical_memory", lambda: 8 * GB)
    assert core_count() == 20
