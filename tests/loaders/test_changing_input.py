"""A file that changes between `load` and the end of its reading."""

import gzip
import io
import os
import pickle
import tarfile
import zipfile

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from databundle import DataBundle, DataSet, write_megatron
from databundle.base.errors import InputError, UnsoundWorkError
from databundle.loaders import files, load
from databundle.pipes import Tokenize
from databundle.recipe import reading
from databundle.recipe.recipe import recipe_of

TEXTS = [f"document {number:05} " * 8 for number in range(3000)]
LINES = "".join(f'{{"text": "{text}"}}\n' for text in TEXTS).encode()


def saved(save):
    save(out := io.BytesIO())
    return out.getvalue()


def save_zip(out):
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("a.jsonl", LINES)


def save_tar(out):
    with tarfile.open(fileobj=out, mode="w") as archive:
        info = tarfile.TarInfo("a.jsonl")
        info.size = len(LINES)
        archive.addfile(info, io.BytesIO(LINES))


def save_arrow(out):
    with pa.ipc.new_stream(out, pa.schema({"text": pa.string()})) as writer:
        writer.write_table(pa.table({"text": TEXTS}), 100)


FILES = {
    "a.jsonl": LINES,
    "a.json": b"[" + b",".join(LINES.splitlines()) + b"]",
    "a.txt": LINES,
    "a.csv": "\n".join(["text", *TEXTS]).encode(),
    "a.jsonl.gz": gzip.compress(LINES, 0),
    "a.zip": saved(save_zip),
    "a.tar": saved(save_tar),
    "a.arrow": saved(save_arrow),
    "a.parquet": saved(lambda out: pq.write_table(pa.table({"text": TEXTS}), out, 100, compression="none")),
}


def truncate(path):
    os.truncate(path, path.stat().st_size * 7 // 8)


def edit(path):
    with path.open("r+b") as file:
        file.write(path.read_bytes().replace(b"document 02", b"Document 02"))


def append(path):
    with path.open("ab") as file:
        file.write(LINES)


def aged(path):
    """A change within one tick of the clock would leave the time as it is."""
    os.utime(path, (1e9, 1e9))
    return path


@pytest.mark.parametrize("change", [truncate, edit, append])
@pytest.mark.parametrize("name", FILES)
def test_a_change_in_the_middle_of_reading_is_named(name, change, write, monkeypatch):
    monkeypatch.setenv("DATABUNDLE_BATCH_BYTES", "30000")
    path = aged(write(name, FILES[name]))
    bundle = load(path, format="text" if name == "a.txt" else None, split_docs="line", on_error="skip")
    batches = reading.batches(recipe_of(bundle["train"]), 1)
    next(batches)
    change(path)
    with pytest.raises(UnsoundWorkError, match=f"{name} has changed"):
        list(batches)


@pytest.mark.parametrize("change", [truncate, edit, append])
@pytest.mark.parametrize("size", [20_000, len(LINES)])
def test_a_change_after_loading_is_noticed_here_and_in_another_process(size, change, write):
    path = aged(write("a.txt", LINES[-size:]))
    recipe = recipe_of(load(path)["train"])
    recipe.origin.check_unchanged()
    change(path)
    with pytest.raises(UnsoundWorkError, match=r"a\.txt has changed"):
        recipe.origin.check_unchanged()
    with pytest.raises(UnsoundWorkError, match=r"a\.txt has changed"):
        list(pickle.loads(pickle.dumps(recipe.partitions[0])).chunks())


def test_a_file_that_has_gone_does_not_spoil_the_work_so_far(write):
    origin = recipe_of(load(path := write("a.txt", "a"))["train"]).origin
    path.unlink()
    with pytest.raises(InputError, match=r"a\.txt has gone") as caught:
        origin.check_unchanged()
    assert not isinstance(caught.value, UnsoundWorkError)


def test_rows_that_are_held_need_no_file(write):
    held = recipe_of(load(path := write("a.txt", "a"))["train"][:])
    path.unlink()
    held.origin.check_unchanged()
    assert [batch["text"].to_pylist() for batch in reading.batches(held)] == [["a"]]


@pytest.mark.parametrize("change", [truncate, edit, append])
def test_shards_that_change_after_loading(change, tmp_path):
    write_megatron(Tokenize("byte").process(DataBundle(datasets={"train": DataSet({"text": TEXTS})})), tmp_path / "a")
    path = aged(tmp_path / "a_text_document.bin")
    recipe = recipe_of(load(tmp_path / "a")["train"])
    chunk = next(recipe.partitions[0].chunks())
    change(path)
    for action in (recipe.origin.check_unchanged, chunk.read):
        with pytest.raises(UnsoundWorkError, match=r"a_text_document\.bin has changed"):
            action()


def test_any_file_system_is_asked_again_after_the_reading(small_batches, monkeypatch, tmp_path):
    monkeypatch.setattr(files, "_REMOTE_BLOCK", 4096)
    memory, address = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/a.csv"
    memory.pipe(address, b"text\n" + b"a row\n" * 100)
    batches = reading.batches(recipe_of(load(address)["train"]), 1)
    next(batches)
    memory.pipe(address, b"text\n")
    with pytest.raises(UnsoundWorkError, match=r"a\.csv has changed"):
        list(batches)
