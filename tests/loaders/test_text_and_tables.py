import os
import re
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from databundle.base.errors import InputError, UsageError
from databundle.loaders import load


def plainly(text, split_docs=None, doc_separator=None):
    """The line and text of each document."""
    text = re.sub("\r\n?", "\n", text)
    if not split_docs and not doc_separator:
        return [(0, text)]
    filled = r"[^\n]*[^ \t\n][^\n]*"
    pattern = {"line": filled, "paragraph": rf"{filled}(\n{filled})*"}.get(split_docs)
    if pattern:
        return [(text.count("\n", 0, found.start()) + 1, found[0]) for found in re.finditer(pattern, text)]
    documents, line = [], 1
    for part in text.split(doc_separator):
        documents += [(line, part)] * bool(part.strip(" \t\n"))
        line += (part + doc_separator).count("\n")
    return documents


@settings(max_examples=2 * settings().max_examples)
@given(
    st.lists(st.lists(st.sampled_from([*"a-é \t\n\n\r\u2028\x85\f", "\r\n", "--", "b" * 20])), min_size=1, max_size=3),
    st.sampled_from(
        [{}, {"split_docs": "line"}, {"split_docs": "paragraph"}, {"doc_separator": "--"}, {"doc_separator": "\n\n"}]
    ),
    st.sampled_from(["1", "2", "5", "100000"]),
    st.sampled_from([("utf-8", "utf-8"), ("utf-8-sig", "utf-8"), ("utf-16", "utf-16")]),
)
def test_text_is_split_alike_for_any_batch_size(tmp_path_factory, read, files, options, size, encodings):
    texts = ["".join(parts) for parts in files]
    paths = [tmp_path_factory.getbasetemp() / f"split{number}.txt" for number in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_bytes(text.encode(encodings[0]))
    with mock.patch.dict(os.environ, DATABUNDLE_BATCH_BYTES=size):
        result = read(paths, encoding=encodings[1], **options)
    assert list(zip(result.lines, result.texts, strict=True)) == [d for t in texts for d in plainly(t, **options)]


@pytest.mark.parametrize("split", [None, "line", "paragraph"])
def test_invalid_bytes_name_their_line_and_the_flag(split, write, read, any_batches):
    path = write("a.txt", b"one\r\n\ntwo\ncaf\xe9\n\nlast")
    with pytest.raises(InputError, match=r"a\.txt, line 4: Byte 4 of the line \(0xe9\).*with encoding"):
        read(path, split_docs=split)
    assert "café" in "".join(read(path, split_docs=split, encoding="cp1252").texts)
    kept = {None: [], "line": ["one", "two", "last"], "paragraph": ["one", "last"]}
    assert read(path, split_docs=split, on_error="skip").texts == kept[split]


@pytest.mark.parametrize(("name", "text"), [("a.txt", "é"), ("a.json", '["é"]'), ("a.csv", "text\r\né")])
def test_other_encodings_are_named_and_never_guessed(name, text, write, read):
    path = write(name, text.encode("utf-16"))
    assert read(path, encoding="utf-16").texts == ["é"]
    with pytest.raises(InputError, match='pass encoding="utf-16"'):
        read(path)
    with pytest.raises(InputError, match="not valid ascii"):
        read(write(name, text), encoding="ascii")


def test_a_huge_document_is_not_copied_into_its_batch(write):
    from databundle.recipe.recipe import recipe_of

    chunk = next(recipe_of(load(write("enwik8", "a" * 9_000_000))["train"]).partitions[0].chunks())
    as_read = pa.py_buffer(chunk.pieces[0].data)
    assert chunk.read()["text"].buffers()[2].address == as_read.address


def test_text_fills_one_field_only(write, read):
    assert read(write("a.txt", "a"), json_keys="content")["content"] == ["a"]
    with pytest.raises(InputError, match="plain text"):
        read(write("a.txt", "a"), json_keys=["q", "a"])


@pytest.mark.parametrize(
    "data",
    [
        'id,text\n1,007\n2,"a,\nb"\n3,\n',
        '\n\nid;TEXT\r\n1;007\r\n;\r\n\r\n2;"a,\nb"\r\n3;""',
        'sep=|\nid|text\n1|007\n2|"a,\nb"\n3|\n',
        ',,\n"id","text",\n1,007\n2,"a,\nb",,\n3,,\n',
        ';\nid;text\n1;007\n2;"a,\nb"\n3;\n',
        'id\ttext\r1\t007\r2\t"a,\nb"\r3\t\r',
        'id, text\n1, 007\n2, "a,\nb"\n3, \n',
        'text\n007\n\n"a,\nb"\n""\n',
    ],
)
def test_csv_as_people_save_it(data, write, read):
    assert read(write("a.csv", data)).texts == ["007", "a,\nb", ""]


def test_csv_bad_rows_have_true_lines(write, read, any_batches):
    path = write("a.csv", b'id,text\n1,"a\nb"\n2\n3,c,d\n4,"e"f\n5,\xff\nid,text\n6,g\n')
    result = read(path, on_error="skip")
    assert (result.texts, result.lines) == (["a\nb", "g"], [2, 9])
    assert result.reasons == [(4, "bad CSV"), (5, "bad CSV"), (6, "bad CSV"), (7, "invalid bytes"), (8, "bad CSV")]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('text\na\n"b\nc\nd\n', "line 3: a quote is never closed"),
        ('text\na\n"b\nc\nd "e" f\n', "line 3: a quote is never closed"),
        ("id:text\n1:a\n", "columns found are: 'id:text'.*delimiter names"),
        ("My corpus\ntext\na\n", "line 2 could be the header.*put an empty line between"),
        ("text,text\na,b\n", "2 columns are called 'text'"),
    ],
)
def test_a_csv_that_skipping_cannot_mend(data, message, write, read):
    with pytest.raises(InputError, match=message):
        read(write("a.csv", data), on_error="skip")


def test_long_cells_and_tsv_without_quoting(write, read):
    assert read(write("a.csv", f"text\n{'x' * 300_000}")).texts == ["x" * 300_000]
    path = write("a.tsv", 'id\ttext\n1\t"Hi" she said\n')
    with pytest.raises(InputError, match=r"line 2.*format=.rawtsv"):
        read(path)
    assert read(path, format="rawtsv").texts == ['"Hi" she said']


def test_parquet_lists_structs_and_other_columns(tmp_path, read, any_batches):
    rows = [{"Text": ["a", "b"], "m": {"title": "t"}, "score": 0.5}, {"Text": [], "m": {"title": ""}, "score": None}]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "a.parquet")
    result = read(path, json_keys=["text", "m.title"], columns=["score"])
    assert (result.texts, result["m.title"], result["score"]) == ([["a", "b"], []], ["t", ""], [0.5, None])
    assert read(path, columns="*")["m"] == [{"title": "t"}, {"title": ""}]
    with pytest.raises(InputError, match=r"columns found are: 'Text', 'm\.title', 'score'"):
        read(path, json_keys="body")
    with pytest.raises(InputError, match="'score' holds double"):
        read(path, json_keys="score")


def test_parquet_bad_rows_have_true_numbers(tmp_path, read, any_batches):
    column = pa.array([b"a"] * 40 + [None, b"\xff", b"b"]).view(pa.string())
    pq.write_table(pa.table({"text": column}), path := tmp_path / "a.parquet", row_group_size=6)
    with pytest.raises(InputError, match="row 41: 'text' is null"):
        read(path)
    result = read(path, on_error="skip")
    assert result.reasons == [(41, "not text"), (42, "invalid bytes")]
    assert (result.lines[-1], result.texts[-1]) == (43, "b")


@pytest.mark.parametrize(
    "options",
    [
        {"format": "docx"},
        {"encoding": "klingon"},
        {"encoding": "zip"},
        {"split_docs": "word"},
        {"split_docs": "line", "doc_separator": "x"},
        {"doc_separator": ""},
        {"delimiter": "ab"},
        {"json_keys": []},
        {"json_keys": ["a", "a"]},
        {"on_error": "ignore"},
        {"max_errors": 5},
        {"on_error": "skip", "max_errors": -1},
        {"conventions": "gpt"},
    ],
    ids=str,
)
def test_wrong_options_are_refused_at_once(options, write):
    with pytest.raises(UsageError):
        load(write("a.txt", "a"), **options)
