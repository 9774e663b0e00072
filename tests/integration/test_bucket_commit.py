"""Many shards put in place on an S3 server on loopback."""

import os
from itertools import count

import pytest

from databundle import DataBundleError, verify, write_megatron
from databundle.base import requests, storage
from databundle.loaders import load
from databundle.pipes import Deduplicate, Shard, Tokenize
from databundle.store.commit import carry_through
from databundle.store.manifest import Places

s3fs = pytest.importorskip("s3fs")
moto_server = pytest.importorskip("moto.server")

FOLDER = "bucket/a [1] & b"
PREFIX = f"s3://{FOLDER}/web.v1"


@pytest.fixture
def bucket(monkeypatch):
    server = moto_server.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    for name in [name for name in os.environ if name.startswith("AWS_") and "METADATA" not in name]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    s3fs.S3FileSystem.clear_instance_cache()
    filesystem = s3fs.S3FileSystem(use_listings_cache=False)
    filesystem.mkdirs("bucket", exist_ok=True)
    yield filesystem
    s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


def test_a_replacement_that_keeps_failing_never_shows_a_false_pair(bucket, corpus, monkeypatch, tmp_path, pairs_in):
    def write(letter, shards, prefix=PREFIX, **options):
        bundle = (Tokenize("byte") | Shard(10)).process(load(paths[letter, shards]))
        return write_megatron(bundle, prefix, num_proc=1, **options)

    def shown():
        names = [name for name in storage.names_in(f"s3://{FOLDER}") if name.endswith((".bin", ".idx"))]
        return {name: bucket.cat_file(f"{FOLDER}/{name}") for name in names}

    paths = {
        key: corpus(texts, f"{key[0]}.jsonl")[0]
        for key, texts in [(("a", 10), ["a" * 10] * 10), (("b", 9), ["b" * 5] * 18)]
    }
    write("b", 9, tmp_path / "local/web.v1")
    write("a", 10)
    before, after, call = shown(), pairs_in(tmp_path / "local"), s3fs.S3FileSystem.call_s3
    assert (len(before), len(after)) == (20, 18)

    def failing(self, method, *more, **arguments):
        if method == "copy_object" and next(copies) == failure:
            raise OSError("The line is down")
        return call(self, method, *more, **arguments)

    monkeypatch.setattr(s3fs.S3FileSystem, "call_s3", failing)
    # Among the .bin files, the .idx files and the provenance: a phase that failed is done again from its start.
    for attempt, failure in enumerate([4, 9 + 4, 9 + 4]):  # noqa: B007
        copies = count()
        with pytest.raises(DataBundleError, match="line is down"):
            carry_through(Places(PREFIX)) if attempt else write("b", 9, overwrite=True)
        now = shown()
        paired = {name: data for name, data in now.items() if name[:-4] + ".idx" in now}
        assert paired.items() <= after.items() and all(name[:-4] + ".bin" in now for name in paired)
        assert bool(paired) == bool(attempt) and not storage.exists(Places(PREFIX).manifest)
    failure = None
    assert write("b", 9).seconds is None
    assert shown() == after and not {"work", "commit.json"} & set(storage.names_in(PREFIX + ".meta"))
    verify(PREFIX)
    bucket.pipe_file(f"{FOLDER}/{min(after)}", b"short")
    assert write("b", 9).seconds is not None and shown() == after


@pytest.mark.parametrize("trouble", [None, "unknown request", "refused key"])
def test_a_folder_is_removed_whatever_becomes_of_bulk_deletes(bucket, monkeypatch, trouble):
    def troubled(self, method, *more, **arguments):
        if trouble == "unknown request":
            raise OSError("Not implemented")
        refused = [arguments["Delete"]["Objects"].pop()] if trouble else []
        return call(self, method, *more, **arguments) | {"Errors": refused}

    for name in ["work/1", "work/2", "work/[3]", "work/in/4", "worker"]:
        bucket.pipe_file(f"bucket/removal/{name}", b"x")
    call = s3fs.S3FileSystem.call_s3
    monkeypatch.setattr(s3fs.S3FileSystem, "call_s3", troubled)
    monkeypatch.setattr(requests, "_S3_MOST_DELETED", 2)
    storage.remove_folder("s3://bucket/removal/work")
    assert bucket.find("bucket/removal") == ["bucket/removal/worker"]


@pytest.mark.slow
def test_a_run_in_a_bucket_grows(bucket, corpus):
    paths = [corpus(["one", "two", "one"], "m.jsonl")[0], corpus(["two", "three"], "a.jsonl")[0]]
    for inputs in (paths[:1], paths[::-1]):
        bundle = (Deduplicate() | Tokenize("byte")).process(load(inputs))
        written = write_megatron(bundle, PREFIX, incremental=True, num_proc=1)
    assert [pair["tokens"] for pair in written.manifest["pairs"]] == [len("onetwo"), len("three")]
    assert written.manifest["dropped"]["exact duplicate"]["listed"] == 2
    verify(PREFIX, source=bundle)
