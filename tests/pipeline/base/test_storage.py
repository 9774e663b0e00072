"""What output assumes about disks and about S3."""

import errno
import os
import stat
from pathlib import Path, PurePath
from unittest.mock import Mock

import pytest

import databundle
from databundle import DataBundle, DataBundleError, DataSet, Vocabulary
from databundle.base import storage
from databundle.loaders import load
from databundle.pipes import AppendEOD, Shard, Tokenize

MOST_PARTS, LARGEST_PART, TIB = 10_000, 5 << 30, 1 << 40


@pytest.mark.parametrize(("code", "status"), [(errno.EINVAL, 0), (errno.ENOTSUP, 0), (errno.EIO, 1)])
def test_a_folder_may_refuse_fsync_but_not_fail_it(cli, corpus, monkeypatch, code, status):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    assert cli("preprocess", "--input", corpus(3)[0], "--tokenizer", "byte", "--output-prefix", "a").status == status
    assert cli("verify", "a").status == status


@pytest.fixture
def s3(monkeypatch):
    """The real s3fs, whose requests are noted and never sent."""

    class Offline(pytest.importorskip("s3fs").S3FileSystem):
        cachable = False

        async def _call_s3(self, method, *_, **arguments):
            self.requests.append((method, arguments))
            return {"UploadId": "1", "CopyPartResult": {"ETag": "e"}, "ContentLength": self.stored_bytes}

    filesystem = Offline(anon=True)
    filesystem.requests, filesystem.stored_bytes = [], 0
    monkeypatch.setattr(storage, "open_filesystem", lambda address: (filesystem, address.removeprefix("s3://")))
    return filesystem


@pytest.mark.parametrize("size", [1 << 30, 489 << 30, 5 * TIB])
def test_a_huge_file_is_copied_in_as_many_parts_as_s3_allows(s3, size):
    s3.stored_bytes = size
    storage.move("s3://bucket/a", "s3://bucket/b")
    ranges = [given["CopySourceRange"] for method, given in s3.requests if method == "upload_part_copy"]
    assert len(ranges) <= MOST_PARTS and ranges[-1].endswith(f"-{size - 1}")


class Upload:
    """Cuts parts as s3fs does, and keeps only their sizes."""

    def __init__(self, filesystem, block_size):
        self.fs, self.blocksize, self.waiting, self.parts = filesystem, block_size, 0, []

    def write(self, data):
        self.waiting += len(data)
        if self.waiting >= self.blocksize:
            self.parts.append(self.waiting)
            self.waiting = 0


@pytest.mark.parametrize(("equal_parts", "limit"), [(False, 5 * TIB), (True, 625 << 30)])
def test_an_upload_stays_within_the_part_limit_or_is_refused(s3, monkeypatch, equal_parts, limit):
    s3.fixed_upload_size, block = equal_parts, bytes(64 << 20)
    monkeypatch.setattr(s3, "open", lambda path, mode, block_size: Upload(s3, block_size))
    monkeypatch.setattr(storage.xxhash, "xxh3_128", lambda: Mock(update=len))
    sink = storage.Sink("s3://bucket/a")
    for _ in range(limit // len(block)):
        sink.write(block)
    parts = sink._file.parts
    assert len(parts) + bool(sink._file.waiting) <= MOST_PARTS and max(parts) <= LARGEST_PART
    assert (len(set(parts)) == 1) == equal_parts
    with pytest.raises(DataBundleError, match=r"can hold only.*Shard"):
        sink.write(b"x")


def test_every_path_may_be_pure(tmp_path, corpus):
    folder = PurePath(tmp_path)
    dataset = DataSet({"text": ["a"]})
    dataset.to_csv(folder / "a.csv")
    assert Path(folder / "a.csv").read_bytes() == b"text\r\na\r\n"
    dataset.save(folder / "saved")
    assert DataSet.load(folder / "saved")["text"] == DataBundle.load(folder / "saved")["train"]["text"] == ["a"]
    Vocabulary().update(["a"]).save(folder / "words")
    assert "a" in Vocabulary.load(folder / "words")

    source = load(PurePath(corpus(["ab", "c"])[0]), output_prefix=folder / "a")
    databundle.compare(source, "byte").plot(folder / "chart.svg")
    databundle.write_megatron((Tokenize("byte") | AppendEOD()).process(source), folder / "a")
    databundle.merge([folder / "a", folder / "a"], folder / "b")
    databundle.blend({folder / "a": 1, folder / "b": 2}, folder / "c")
    databundle.verify(folder / "b")
    databundle.inspect_shards(folder / "b")
    databundle.write_report(folder / "b", folder / "b.html")
    assert len(databundle.IndexedDataset(folder / "b_text_document")) == 4
    assert len(databundle.TokenWindows(folder / "b", 3)) == 3
    assert {"chart.svg", "b.html", "c.meta"} <= set(os.listdir(folder))


def test_a_tokenizer_may_be_a_path_and_a_lone_prefix_is_no_list(tmp_path):
    import tokenizers

    tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).save(str(path := PurePath(tmp_path, "t.json")))
    bundle = DataBundle(datasets={"train": DataSet({"text": ["a"]})})
    databundle.write_megatron(Tokenize(path).process(bundle), tmp_path / "a")
    for read in (databundle.verify, databundle.inspect_shards, databundle.write_report):
        read(tmp_path / "a", tokenizer=path)
    for join in (databundle.merge, databundle.blend):
        with pytest.raises(DataBundleError, match="Give a list"):
            join(tmp_path / "a", tmp_path / "b")


def test_folders_are_synced_between_kinds_of_file_and_not_between_shards(tmp_path, corpus, monkeypatch):
    def write():
        bundle = (Tokenize("byte") | Shard(10)).process(load(path))
        databundle.write_megatron(bundle, folder / "web.v1", overwrite=True, num_proc=1)

    def noting(verb, real):
        def call(*paths, **options):
            if (target := Path(paths[-1])).parent == folder:
                events.append(verb + target.suffix)
            return real(*paths, **options)

        return call

    path, folder, events = corpus(["a" * 10] * 12)[0], tmp_path / "out", []
    write()
    monkeypatch.setattr(os, "replace", noting("move", os.replace))
    monkeypatch.setattr(os, "remove", noting("remove", os.remove))
    monkeypatch.setattr(os, "fsync", lambda fd: os.path.samestat(os.fstat(fd), folder.stat()) and events.append("sync"))
    write()
    assert events == [event for kind in ("remove.idx", "move.bin", "move.idx") for event in [*[kind] * 12, "sync"]]
