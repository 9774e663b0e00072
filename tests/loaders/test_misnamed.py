"""Content that its name does not announce. Each piece of advice is followed."""

import gzip
import io
import json
import lzma
import re
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from databundle import DataBundleError

TEXTS = ["The tide turned.", "Привет, как дела у тебя сегодня"]
ROWS = [{"text": text} for text in TEXTS]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a1' * 32}\nsize 12345\n".encode()


def table(writer):
    writer(pa.Table.from_pylist(ROWS), sink := io.BytesIO())
    return sink.getvalue()


def arrow_stream(rows, sink):
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_table(rows)


def zipped(name, data):
    with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive:
        archive.writestr(name, data)
    return sink.getvalue()


def tarred(name, data):
    with tarfile.open(fileobj=(sink := io.BytesIO()), mode="w") as archive:
        (info := tarfile.TarInfo(name)).size = len(data)
        archive.addfile(info, io.BytesIO(data))
    return sink.getvalue()


@pytest.fixture(params=["file", "zip", "tar"])
def place(request, write):
    pack = {"zip": zipped, "tar": tarred}.get(request.param)
    return lambda name, data: write(f"a.{request.param}", pack(name, data)) if pack else write(name, data)


def follow(read, path, option, **options):
    """Does what each refusal says first, until there is none."""
    for _ in range(3):
        try:
            return read(path, **options).texts
        except DataBundleError as error:
            options[option] = re.search(rf"--{option} ([\w-]+)", error.args[0])[1]
    pytest.fail("The advice leads nowhere")


WET = b"WARC/1.0\r\nWARC-Type: conversion\r\nContent-Length: %d\r\n\r\n%b\r\n\r\n"
CONTENTS = {
    "lines": LINES,
    "array": json.dumps(ROWS, indent=2).encode(),
    "parquet": table(pq.write_table),
    "arrow": table(arrow_stream),
    "wet": b"".join(WET % (len(text.encode()), text.encode()) for text in TEXTS),
    "doc": "".join(f'<doc id="1" url="u" title="t">\n{text}\n</doc>\n' for text in TEXTS).encode(),
}


@pytest.mark.parametrize("kind", CONTENTS)
def test_records_under_the_name_of_text(read, place, any_batches, kind):
    assert follow(read, place("part.txt", CONTENTS[kind]), "format") == TEXTS


@pytest.mark.parametrize("data", [zipped("a.jsonl", LINES), tarred("a.jsonl", LINES)], ids=["zip", "tar"])
def test_an_archive_without_its_extension(read, write, data):
    assert follow(read, write("download", data), "format") == TEXTS


@pytest.mark.parametrize(("extension", "pack"), [("gz", gzip.compress), ("xz", lzma.compress)])
def test_compressed_data_without_its_extension(read, write, extension, pack):
    assert follow(read, write("prose", pack(b"Prose.")), "format") == ["Prose."]
    assert follow(read, write("records", pack(LINES)), "format", format=f"jsonl.{extension}") == TEXTS
    with pytest.raises(DataBundleError, match="holds JSON Lines"):
        read(write("records", pack(LINES)), format=extension)


def test_a_first_record_that_is_longer_than_the_look(read, write):
    texts = ["é\n" * 20_000, "b"]
    path = write("part", "".join(json.dumps({"text": text}) + "\n" for text in texts))
    assert follow(read, path, "format") == texts


def test_text_that_is_asked_for_is_read(read, place):
    assert read(place("part.txt", LINES), format="text").texts == [LINES.decode()]


@pytest.mark.parametrize("data", [LINES, POINTER, b"a\0b\0c\0"])
def test_neox_takes_any_text(read, write, data):
    assert read(write("a.txt", data), conventions="neox").texts == [data.decode()]


@pytest.mark.parametrize(
    "text",
    ['{"a": 1} is JSON.', '["Hello"] he said', "[1] Notes", '{"error": 404}', "PAR1 is a gene", "a\0b", "<doc>x</doc>"],
)
def test_text_that_only_looks_like_something_else(read, write, text):
    assert read(write("a.txt", text)).texts == [text]


def test_a_dump_is_read_as_it_is_with_a_hint(read, place, caplog):
    assert read(place("enwik8", b"<mediawiki>&amp;")).texts == ["<mediawiki>&amp;"]
    assert "mediawiki" in caplog.text.partition("For its articles")[2]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.zst", "a.parquet", "a.csv", "b.zip", "b.tar.gz", "a.wet.gz"])
def test_a_pointer_is_refused_under_any_name(read, place, name):
    with pytest.raises(DataBundleError, match=f"{name} is only a git-LFS pointer"):
        read(place(name, POINTER), on_error="skip")


def test_text_about_pointers_is_read(read, place):
    assert read(place("a.txt", POINTER + b"That is one.")).texts == [POINTER.decode() + "That is one."]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-16"])
@pytest.mark.parametrize("text", TEXTS)
def test_utf16(read, place, encoding, text):
    path = place("a.txt", text.encode(encoding))
    assert follow(read, path, "encoding", format="text", split_docs="line", on_error="skip") == [text]
