"""The same documents in every container, whole and damaged."""

import bz2
import csv
import gzip
import io
import json
import lzma
import pickle
import random
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from databundle import write_megatron
from databundle.base.errors import InputError
from databundle.loaders import compression, load
from databundle.pipes import AppendEOD, Tokenize
from databundle.recipe import reading
from databundle.recipe.recipe import recipe_of

try:
    from compression import zstd
except ImportError:
    from backports import zstd

AWKWARD = ['a "quote", a\ttab\nand a line', "2020-01-01", "007", "NA", "中文\u2028é😀", "\\", "[{,}]", " x ", "y" * 900]
DOCUMENTS = [f"{text}{number or ''}" for number in range(12) for text in AWKWARD]


def jsonl(documents=DOCUMENTS):
    return "".join(json.dumps({"id": [n, "x"][n % 2], "text": d}) + "\n" for n, d in enumerate(documents)).encode()


def array(**options):
    return json.dumps([{"text": text} for text in DOCUMENTS], ensure_ascii=False, **options).encode()


def delimited(delimiter):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows([("id", "text"), *enumerate(DOCUMENTS)])
    return out.getvalue().encode()


def table(save, kind=None):
    out = io.BytesIO()
    save(pa.table({"id": range(len(DOCUMENTS)), "text": pa.array(DOCUMENTS, kind)}), out)
    return out.getvalue()


def parquet(kind=None):
    options = {"row_group_size": 10, "compression": "none", "write_page_checksum": True}
    return table(lambda rows, out: pq.write_table(rows, out, **options), kind)


def ipc(new, kind=None):
    def save(rows, out):
        with new(out, rows.schema) as writer:
            writer.write_table(rows, 10)

    return table(save, kind)


def dat():
    return b"".join(b"%016d%b" % (len(text.encode()), text.encode()) for text in DOCUMENTS)


def zipped(members, method=zipfile.ZIP_DEFLATED):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return out.getvalue()


def tarred(members):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(data), 1.5
            archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


def gz(data):
    return gzip.compress(data, mtime=0)


def xz(data):
    return lzma.compress(data, preset=0)


def zst(data):
    return zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1})


def long_window(data):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    return compressor.compress(data) + compressor.flush()


def in_two(compress):
    return compress(jsonl()[:1001]) + compress(b"") + compress(jsonl()[1001:])


TEXTS = {f"d/{number}.txt": text.encode() for number, text in enumerate(DOCUMENTS)}
LITTER = {"__MACOSX/d/._1.txt": b"\xff", "d/.DS_Store": b"\xff"}
MIXED = {"b.jsonl.gz": gz(jsonl(DOCUMENTS[:50])), "a": DOCUMENTS[50].encode(), "c.JSON": jsonl(DOCUMENTS[51:])}
FILES = {
    "a.jsonl": jsonl,
    "windows.NDJSON": lambda: b"\xef\xbb\xbf" + jsonl().replace(b"\n", b"\r\n\r\n \r\n").rstrip(),
    "mac.jsonl": lambda: jsonl().replace(b"\n", b"\r"),
    "lines.json": lambda: b"\n" + jsonl(),
    "lines.json.gz": lambda: gz(jsonl()),
    "array.json": array,
    "pretty.json": lambda: b"\xef\xbb\xbf\n " + array(indent="\t").replace(b"\n", b"\r\n") + b"\n",
    "array.json.gz": lambda: gz(array()),
    "strings.json.zst": lambda: zst(json.dumps(DOCUMENTS).encode()),
    "strings.jsonl": lambda: "\n".join(map(json.dumps, DOCUMENTS)).encode(),
    "a.JSONL.GZ": lambda: in_two(gz) + bytes(9),
    "a.jsonl.zst": lambda: b"\x50\x2a\x4d\x18\x01\0\0\0x" + in_two(zst),
    "long.jsonl.zstd": lambda: long_window(jsonl()),
    "a.jsonl.bz2": lambda: in_two(bz2.compress),
    "a.jsonl.xz": lambda: in_two(xz),
    "a.csv": lambda: delimited(","),
    "excel.csv": lambda: b"\xef\xbb\xbf" + delimited(";").replace(b"text", b"Text ", 1) + b";\r\n",
    "a.tsv.gz": lambda: gz(delimited("\t")),
    "a.parquet": parquet,
    "dictionary.parquet": lambda: parquet(pa.dictionary(pa.int32(), pa.string())),
    "a.parquet.gz": lambda: gz(parquet()),
    "file.arrow": lambda: ipc(pa.ipc.new_file, pa.string_view()),
    "stream.arrow": lambda: ipc(pa.ipc.new_stream, pa.binary()),
    "a.dat.zst": lambda: zst(dat()),
    "texts.zip": lambda: zipped({"d/": b"", **LITTER, **TEXTS}),
    "mixed.zip": lambda: zipped(MIXED),
    "table.zip": lambda: zipped({"a.parquet": parquet()}),
    "texts.tar": lambda: tarred(LITTER | TEXTS),
    "mixed.tgz": lambda: gz(tarred(MIXED)),
    "joined.tar": lambda: tarred({"a.jsonl": jsonl(DOCUMENTS[:9])}) + tarred({"b.jsonl": jsonl(DOCUMENTS[9:])}),
    "nested.tar.bz2": lambda: bz2.compress(tarred({"inner.zip": zipped({"a.csv": delimited(",")})})),
    "a.jsonl.zst.tar": lambda: tarred({"part": zst(jsonl())}),
    "urlsf_subset00-1_data.xz": lambda: xz(tarred(TEXTS)),
    "openwebtext.tar.xz": lambda: xz(tarred({"openwebtext/urlsf_subset00-1_data.xz": xz(tarred(TEXTS))})),
}


def shards(path, folder):
    write_megatron((Tokenize("byte") | AppendEOD()).process(load(path)), str(folder / "out"))
    return [(folder / f"out_text_document.{extension}").read_bytes() for extension in ("bin", "idx")]


@pytest.fixture(scope="module")
def plain_shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    (folder / "a.jsonl").write_bytes(jsonl())
    return shards(folder / "a.jsonl", folder)


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_shards(name, write, tmp_path, plain_shards):
    assert shards(write(name, FILES[name]()), tmp_path) == plain_shards


@pytest.mark.parametrize("name", FILES)
def test_small_batches_sent_to_other_processes_give_the_same_documents(name, write, monkeypatch):
    monkeypatch.setenv("DATABUNDLE_BATCH_BYTES", "101")
    monkeypatch.setattr(compression, "_INPUT_BYTES", 7)
    path = write(name, FILES[name]())
    stream = recipe_of(load(path)["train"])
    texts = []
    for partition in pickle.loads(pickle.dumps(stream.partitions)):
        chunks = pickle.loads(pickle.dumps(list(partition.chunks())))
        assert sum(chunk.stored_bytes for chunk in chunks) == partition.stored_bytes
        assert max(chunk.nbytes for chunk in chunks) < 3000
        texts += (text for chunk in chunks for text in chunk.read()["text"].to_pylist())
    assert texts == DOCUMENTS
    assert stream.stored_bytes == path.stat().st_size
    if name in ("a.jsonl", "lines.json", "a.parquet", "texts.zip"):
        assert len(stream.partitions) > 1


CHECKSUMMED = ["array.json.gz", "strings.json.zst", "a.jsonl.bz2", "a.jsonl.xz", "mixed.tgz", "a.JSONL.GZ"]


@pytest.mark.parametrize(
    "name", [*CHECKSUMMED, "a.jsonl.zst", "array.json", "a.parquet", "file.arrow", "stream.arrow", "mixed.zip"]
)
def test_a_truncated_file_is_never_a_short_read(name, write, read):
    data = FILES[name]()
    for length in [*range(1, len(data) - 10, len(data) // 11), len(data) - 10]:
        with pytest.raises(InputError, match=name):
            read(write(name, data[:length]), on_error="skip")


@pytest.mark.parametrize("length", [0, 100, 512, 1536, 1600, 2048, 2100])
def test_a_tar_cut_even_between_members_is_an_error(length, write, read):
    with pytest.raises(InputError, match="damaged"):
        read(write("a.tar", tarred(TEXTS)[:length]))


def test_a_damaged_tar_header_does_not_end_the_archive(write, read):
    data = bytearray(tarred(TEXTS))
    data[2048 + 10] ^= 1
    with pytest.raises(InputError, match="bad checksum at byte 2,048"):
        read(write("a.tar", data))


@pytest.mark.parametrize(("extension", "compress"), [("gz", gz), ("zst", zst), ("bz2", bz2.compress), ("xz", xz)])
def test_a_damaged_second_stream_is_not_padding(extension, compress, write, read):
    for data in (compress(jsonl()) + b"?" + compress(jsonl())[1:], b""):
        with pytest.raises(InputError, match=r"damaged|cut short"):
            read(write(f"a.jsonl.{extension}", data))


def damaged(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 8])):
        at = chance.choice([chance.randrange(len(data)), min(chance.randrange(200), len(data) - 1)])
        at = chance.choice([at, len(data) - 1 - at])
        new = chance.choice([chance.randbytes(1), chance.choice(b'"\\[]{},\n\r\0\xff9').to_bytes(), b"\\ud800", b""])
        data[at : at + 1] = new
    return data


FUZZED = {name: FILES[name] for name in CHECKSUMMED} | {
    **{name: FILES[name] for name in ["a.jsonl", "pretty.json", "a.csv", "a.parquet", "file.arrow", "stream.arrow"]},
    "a.dat": dat,
    "a.txt": lambda: "\n\n".join(DOCUMENTS).encode(),
    "a.zip": lambda: zipped(MIXED, zipfile.ZIP_STORED),
    "b.zip": lambda: zipped(MIXED),
    "a.tar": lambda: tarred(MIXED),
}


@pytest.mark.parametrize("name", FUZZED)
def test_fuzzed_input_ends_in_valid_text_or_our_own_error(name, write):
    chance, data = random.Random(name), FUZZED[name]()
    refused = 0
    for _ in range(60):
        options = chance.choice([{}, {"split_docs": "paragraph"}, {"doc_separator": ","}, {"encoding": "gb18030"}])
        try:
            bundle = load(write(name, damaged(data, chance)), on_error="skip", **options)
            texts = [
                text for batch in reading.batches(recipe_of(bundle["train"]), 1) for text in batch["text"].to_pylist()
            ]
        except InputError as error:
            assert name in str(error)
            refused += 1
        else:
            assert all(isinstance(text, str | list) for text in texts)
            if name in CHECKSUMMED and "encoding" not in options and name != "mixed.tgz":
                assert texts == DOCUMENTS
    assert refused or name in ("a.jsonl", "a.txt", "a.csv")  # In those, such damage can be skipped.


def test_members_of_no_known_format_are_reported_and_counted(write, read, caplog):
    for name, pack in [("a.zip", zipped), ("a.tar", tarred)]:
        result = read(write(name, pack({"logo.png": b"\xff", "a.txt": b"one"})))
        assert result.texts == ["one"]
        assert sum(batch.counts["", "archive members skipped (of no known format)"] for batch in result.batches) == 1
        assert f"{name} (of no known format): logo.png" in caplog.text
        only = write(name, pack({"dump.xml": b"<a/>"}))
        with pytest.raises(InputError, match=r"only dump\.xml.*format=.text"):
            read(only)
        assert read(only, format="text").texts == ["<a/>"]


def test_an_error_names_the_member_and_its_line(write, read):
    with pytest.raises(InputError, match=r"a\.tar, member in\.zip/x\.jsonl, line 2: Bad JSON"):
        read(write("a.tar", tarred({"in.zip": zipped({"x.jsonl": b'"a"\n{\n'})})))


def test_archives_nested_without_end_are_refused(write, read):
    data = zipped({"a.txt": b"a"})
    for _ in range(4):
        data = zipped({"a.zip": data})
    with pytest.raises(InputError, match="nested more than 4 deep"):
        read(write("a.zip", data))


def test_format_overrides_the_name_but_keeps_its_compression(write, read):
    assert read(write("a.txt.gz", gz(jsonl())), format="jsonl").texts == DOCUMENTS
    assert read(write("a.0001.gz", gz(jsonl())), format="JSONL").texts == DOCUMENTS
    assert read(write("download", zst(jsonl())), format="jsonl.zst").texts == DOCUMENTS
    assert read(write("download", zipped(MIXED)), format="zip").texts == DOCUMENTS
    with pytest.raises(InputError, match="begins as compressed data does"):
        read(write("a.jsonl", gz(jsonl())))


def test_small_files_that_expand_hugely_are_streamed(write, tmp_path, monkeypatch):
    monkeypatch.setenv("DATABUNDLE_BATCH_BYTES", "4096")
    for name in "ab":
        write(f"{name}.jsonl.zst", zst(b'{"text": "again"}\n' * 10_000))
    (partition,) = recipe_of(load(tmp_path)["train"]).partitions
    chunks = list(partition.chunks())
    assert max(chunk.nbytes for chunk in chunks) < 8192
    assert sum(len(chunk.read()) for chunk in chunks) == 20_000


NEOX = {
    "a.txt": (b"\xef\xbb\xbf a\r\nb\r", ["\ufeff a\nb\n"]),
    "a.zip": (zipped({"z.jsonl": b'{"text": "a"}\r\n', "d/": b"", "._a": b"b"}), ['{"text": "a"}\r\n', "b"]),
    "a.tar.gz": (gz(tarred({"z.csv": b"text\r\na", "a.png": b"b"})), ["text\r\na", "b"]),
    "a.jsonl": (b'"a"\n{"text": ["b", "", "c"]}\n{"text": null}\n{"text": []}\n', ["a", "b\n\n\n\nc", "", ""]),
    "lists.jsonl.zst": (zst(b'{"text": ["b", "c"]}\n{"text": []}\n'), ["b\n\nc", ""]),
    "a.jsonl.zst.tar": (tarred({"part.txt": zst(b'{"text": "a"}')}), ["a"]),
    "a.json.zst": (zst(b'["a", "b"]'), ["a", "b"]),
    "a.dat.zst": (zst(b"0000000000000003a\r\n"), ["a\r\n"]),
    "a.json.gz": (gz(b'{"text": "a"}'), ["a"]),
    "a.jsonl.gz": (gz(b'{"text": "a"}'), ["a"]),
    "a.csv.gz": (gz(b"a\r\n\nb\rc"), ["a\r\n", "\n", "b\rc"]),
    "urlsf_subset1_data.xz": (xz(tarred({"a.json": b"[]"})), ["[]"]),
    "openwebtext.tar.xz": (xz(tarred({"part": xz(tarred({"a.json": b"[]"}))})), ["[]"]),
}


@pytest.mark.parametrize("name", NEOX)
def test_neox_conventions(name, write, read, any_batches):
    data, expected = NEOX[name]
    assert read(write(name, data), conventions="neox").texts == expected


def test_a_neox_folder_is_flat_has_no_splits_and_only_its_own_formats(write, read, tmp_path):
    for name in ["train.txt", "test.txt", "sub/a.txt", "a.json", "plain", "A.TXT"]:
        write(name, name)
    assert read(tmp_path, conventions="neox").texts == ["test.txt", "train.txt"]
