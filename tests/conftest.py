import gc
import json
import os
import random
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, Phase, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    report_multiple_bugs=False,
    phases=set(Phase) - {Phase.explain},
    deadline=None,
    database=None,
    max_examples=20,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=100)
settings.load_profile("seeded")

# As in the command: modules and vocabularies are millions of lasting objects, and walking them is a tenth of the time.
gc.set_threshold(200_000)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Kept between runs, and apart from the user's own: what is derived from a tokenizer is slow to derive again.
os.environ.setdefault("DATABUNDLE_CACHE", str(Path(tempfile.gettempdir(), f"databundle-tests-{os.getuid()}")))


@pytest.fixture(autouse=True, scope="session")
def _no_waiting_for_the_disk():
    """No test cuts the power. A bad descriptor still fails, and commands in processes of their own still sync."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: os.fstat(descriptor) and None)
        yield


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
def corpus(tmp_path):
    """Writes a JSON Lines file of the given texts, or of that many made-up ones, and returns its path and texts."""

    def write(texts=300, name="corpus.jsonl"):
        if isinstance(texts, int):
            chance, words = random.Random(name), ["token", "shard", "día", "中国", "of", "the", "42", "\n"]
            texts = [f"{n} " + " ".join(chance.choices(words, k=chance.randint(1, 30))) for n in range(texts)]
        path = tmp_path / name
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        return path, texts

    return write


@pytest.fixture
def pairs_in():
    """The names and bytes of the .bin and .idx files in a folder."""
    return lambda folder: {p.name: p.read_bytes() for p in Path(folder).glob("*") if p.suffix in (".bin", ".idx")}


@pytest.fixture
def small_batches(monkeypatch):
    """Batches of 256 bytes and partitions of 8 KiB, so that a small file has many of both."""
    monkeypatch.setenv("DATABUNDLE_BATCH_BYTES", "256")
