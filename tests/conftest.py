import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Kept between runs, and apart from the user's own: what is derived from a tokenizer is slow to derive again.
os.environ.setdefault("DATABUNDLE_CACHE", str(Path(tempfile.gettempdir(), f"databundle-tests-{os.getuid()}")))


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs `databundle ARGS...` in this process, in the test's own folder."""
    from databundle.scripts.main import main

    monkeypatch.chdir(tmp_path)

    def run(*args):
        capsys.readouterr()
        try:
            status = main([str(arg) for arg in args])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def small_batches(monkeypatch):
    """Batches of 256 bytes and partitions of 8 KiB, so that a small file has many of both."""
    monkeypatch.setenv("DATABUNDLE_BATCH_BYTES", "256")
