"""Arrow aborts a process whose exit finds one of its own threads holding a Python file, so none may get one."""

import contextlib
import io
import threading

from databundle import DataBundle, DataSet, inspect_shards, verify, write
from databundle.base import storage
from databundle.pipes import Deduplicate, Tokenize


def test_parquet_files_are_read_by_pythons_threads_alone(tmp_path, monkeypatch):
    bundle = DataBundle(datasets={"train": DataSet({"text": ["a", "b", "a"]})})
    write((Deduplicate() | Tokenize("byte")).process(bundle), tmp_path / "out", "parquet")
    names, foreign, reading = set(), set(), storage.reading

    class Watched(io.FileIO):
        def read(self, *size):
            names.add(self.name)
            if isinstance(threading.current_thread(), threading._DummyThread):
                foreign.add(self.name)
            return super().read(*size)

    def watching(address, *arguments, **options):
        is_parquet = address.endswith(".parquet")
        return contextlib.closing(Watched(address)) if is_parquet else reading(address, *arguments, **options)

    monkeypatch.setattr(storage, "reading", watching)
    verify(tmp_path / "out")
    assert inspect_shards(tmp_path / "out")["dtype"] == "int32"
    assert names == set(map(str, tmp_path.rglob("*.parquet"))) and len(names) == 3
    assert not foreign
