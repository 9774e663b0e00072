"""The shapes of JSON and CSV. Where an error gives advice, the tests follow it."""

import csv
import gzip
import io
import json
import os
import re
import tarfile
from unittest import mock

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from databundle.arrays.batch import Source
from databundle.base.errors import InputError
from databundle.loaders.conventions import Conventions
from databundle.loaders.cutting import Options
from databundle.loaders.formats import delimited, json_object

TEXTS = ['a "b", [c]', "d\\\né}", "e"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
TURNS = [{"from": "me", "value": "Hello there"}, {"from": "you", "value": "Good day"}]


@pytest.fixture
def advice(read):
    """The options that each sentence or alternative of a refusal offers."""

    def advice(path, **options):
        with pytest.raises(InputError) as refusal:
            read(path, **options)
        option = r"""(\w+)=(?:"([^"]*)"|'([^']*)')"""
        runs = (found[0] for found in re.finditer(rf"(?:{option} ?)+", str(refusal.value)))
        return [{name: one or other for name, one, other in re.findall(option, run)} for run in runs]

    return advice


def texts_with(read, path, options):
    return read(path, **options)[options.get("json_keys", "text")]


def test_indented_objects_in_a_tar_and_in_a_row(write, read, tmp_path, any_batches):
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as archive:
        for row in ROWS:
            archive.add(write("one", json.dumps(row | {"tags": [{"a": 1}]}, indent="\t")), f"{row['id']}.json")
    assert read(tmp_path / "a.tgz").texts == TEXTS
    assert read(write("b.json", "\r\n".join(json.dumps(row, indent=2) for row in ROWS))).texts == TEXTS


def test_a_bad_object_among_files_can_be_skipped(write, read, tmp_path):
    for name, value in enumerate(['"a"', "null", "tru"]):
        write(f"{name}.json", f'{{\n "text": {value}\n}}')
    result = read(tmp_path, on_error="skip")
    assert (result.texts, result.reasons) == (["a"], [(1, "not text"), (1, "bad JSON")])


@pytest.mark.parametrize("indent", [None, 0, 2])
def test_records_under_a_nested_key(indent, write, read, any_batches):
    data = json.dumps({"by": [{"name": "x"}], "result": {"n": [3], "hits": ROWS}, "next": None}, indent=indent)
    path = write("a.json.gz", gzip.compress(data.encode()))
    assert read(path).texts == read(path, records_key="result.hits").texts == TEXTS


@given(st.lists(st.text('a"\\\n[]{},:é'), min_size=1), st.sampled_from([None, 1]), st.integers(1, 40), st.booleans())
def test_an_object_becomes_its_records_wherever_the_blocks_end(texts, indent, size, named):
    rows = [{"text": text, "more": [[text], {"text": []}]} for text in texts]
    data = json.dumps({"x" + texts[0]: texts, "in": {"rows": rows, "z": [[]]}}, indent=indent).encode() * 2
    blocks = [data[at : at + size] for at in range(0, len(data), size)]
    options = Options(Conventions(), records_key="in.rows" if named else None)
    lines = b"".join(json_object.object_lines(blocks, Source("a"), options))
    assert list(map(json.loads, lines.splitlines())) == rows * 2


def test_only_the_list_of_records_may_pass_the_limit(write, read, monkeypatch, small_batches):
    monkeypatch.setattr(json_object, "MAX_HELD_BYTES", 5000)
    monkeypatch.setattr(json_object, "PEEK_BYTES", 1000)
    with mock.patch.dict(os.environ, DATABUNDLE_BATCH_BYTES="500", DATABUNDLE_PARTITION_BYTES="4000"):
        result = read(write("a.json", json.dumps({"data": ROWS * 200})))
        assert result.texts == TEXTS * 200 and len(result.recipe.partitions) > 1
        for long in ({"html": "x" * 9000, "text": "a"}, {"text": "a", "spans": ROWS * 200}):
            assert read(write("b.json", f"{json.dumps(long)}\n" * 2)).texts == ["a", "a"]
        with pytest.raises(InputError, match=r"limit of 5,000 bytes.*orient='records'"):
            read(write("c.json", pd.DataFrame(ROWS * 200).to_json()))


@pytest.mark.parametrize("first", ['{"text": "a', '{"text": "a",', '{"text": "a"', '{"data": [{"text": "a"}]}'])
def test_lines_stay_lines_when_the_first_is_bad(first, write, read, any_batches):
    result = read(write("a.json", first + '\n{"text": "b"}\n'), on_error="skip")
    assert (result.texts, result.lines, len(result.bad)) == (["b"], [2], 1)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
def test_what_pandas_writes(orient, indent, write, read, any_batches):
    path = write("a.json", pd.DataFrame(ROWS, index=[10, 2, 7]).to_json(orient=orient, indent=indent))
    result = read(path, columns=["id"])
    assert (result.texts, result["id"]) == (TEXTS, [0, 1, 2])


def test_pandas_rows_without_names_are_refused(write, advice):
    assert {"orient": "records"} in advice(write("a.json", pd.DataFrame(ROWS).to_json(orient="values")))


@pytest.mark.parametrize(
    ("name", "value", "readings"),
    [
        ("a.json", {"train": ROWS[:2], "test": ROWS[2:]}, [TEXTS[:2], TEXTS[2:]]),
        ("a.json", {"segments": ROWS, "text": "all"}, [["all"], TEXTS]),
        ("a.json", {"id": [1, 2, 3], "text": TEXTS}, [[TEXTS], TEXTS]),
        ("a.json", {"text": {"en": "yes", "de": "ja"}}, [["yes", "ja"], ["yes"]]),
        ("a.json", {"q": ROWS[0], "a": ROWS[1]}, [TEXTS[:2], TEXTS[:1]]),
        ("a.json", {"0": ROWS[0] | {"notes": ROWS[2:]}, "1": ROWS[1]}, [TEXTS[:2], TEXTS[2:]]),
        ("a.jsonl", {"by": "me", "data": TEXTS}, [[TEXTS], TEXTS]),
        ("a.json", {"chat": TURNS}, [[["Hello there", "Good day"]], ["Hello there", "Good day"]]),
        ("a.jsonl", {"text": TURNS}, [[["Hello there", "Good day"]], ["Hello there", "Good day"]]),
        ("a.jsonl", {"text": {"0": "a", "1": "b"}}, [["a", "b"]]),
        ("a.jsonl", {"text": {"id": 1, "body": "a"}}, [["a"]]),
        ("a.jsonl", ROWS, [TEXTS]),
        ("a.ndjson", {"data": ROWS}, [TEXTS]),
        ("a.ndjson", ROWS, [TEXTS]),
    ],
)
def test_each_reading_is_named_with_its_flags(name, value, readings, write, read, advice):
    path = write(name, json.dumps(value, indent=None if name == "a.jsonl" else 1))
    offers = advice(path)[: len(readings)]
    assert [texts_with(read, path, offer) for offer in offers] == readings


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ('{\n"data": [{"text": "a"}, {"text": "b"}', {}, "cut short"),
        ('{\n"text": "a\nb"}', {}, "line 2: bad JSON: a string is not closed"),
        ('{\n"text": "a"}\n"b"', {}, "line 3: bad JSON: only another object"),
        ('{\n"text": "a"},\n{"text": "b"}', {}, "line 2: bad JSON: only another object"),
        ('{\n"data": [{"text": "a"}] "b": 1}', {}, "bad JSON around"),
        ('{\n"data": [{"text": "a"}}', {}, "bad JSON|cut short"),
        ('{"a": [{}, {"text": "a"}], "b": [{"text": "b"}]}', {}, "both 'b' and 'a'"),
        ('{"a": [{}, {"text": "a"}]}', {}, "records_key='a'"),
        ('{"data": []}', {"records_key": "rows"}, "keys found are: 'data'"),
    ],
)
def test_an_object_that_skipping_cannot_mend(data, options, message, write, read, any_batches):
    with pytest.raises(InputError, match=message):
        read(write("a.json", data), on_error="skip", **options)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_key_inside_a_list(name, write, read, any_batches):
    rows = [{"chat": chat} for chat in (TURNS, None, [TURNS[0], {"from": "x"}], TURNS[1:])]
    path = write(name, "\n".join(map(json.dumps, rows)))
    if name == "a.parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    result = read(path, json_keys="chat.value", on_error="skip")
    assert result["chat.value"] == [["Hello there", "Good day"], ["Good day"]]
    assert [record.line for record in result.bad] == [2, 3]
    with pytest.raises(InputError, match=r"Did you mean json_keys='chat\.value'"):
        read(path, json_keys="chat.values")


@pytest.mark.parametrize(
    ("name", "top", "titles"),
    [
        ("a.tsv", "Answers\nMay 2024\t\nid\ttext\n1\t", 2),
        ("a.csv", "Answers, all of them\n;\nid;text\n1;", 1),
        ("a.csv", '"Answers\nof May",\nBy,me\n\nid,text\n1,', 2),
        ("a.csv", "Answers\r\n\r\ntext\r\n", 1),
    ],
)
def test_a_title_is_skipped_and_counted(name, top, titles, write, read):
    result = read(write(name, top + "a\n"))
    assert (result.texts, result.lines) == (["a"], [top.count("\n") + 1])
    assert sum(batch.counts["", delimited.TITLE_LINES] for batch in result.batches) == titles


@pytest.mark.parametrize("end", ["\n", "\r\r\n"])
def test_a_cell_that_says_text_is_no_header(end, write, read):
    path = write("a.csv", end.join(["kind,body", "text,a", "image,b"]))
    with pytest.raises(InputError, match="could be the header, or a row of data"):
        read(path)
    assert read(path, json_keys="body")["body"] == ["a", "b"]


def test_a_title_above_all_columns(write, read):
    assert read(write("a.csv", "Answers,\n,\nid,body\n1,a\n"), columns="*")["body"] == ["a"]
    assert read(write("b.csv", "body,\n,\na,\n"), columns="*")["body"] == ["a"]


def test_quoted_names_are_no_raw_tsv(write, read, advice):
    path = write("a.tsv", '"id"\t"text"\n"1"\t"a"\n')
    assert read(path, **advice(path, format="rawtsv")[0]).texts == ["a"]


def test_a_file_without_a_header(write, read):
    path = write("a.tsv.gz", gzip.compress(b"1\ta\n2\tb\n"))
    with pytest.raises(InputError, match="name all the columns in order with headers"):
        read(path)
    assert read(path, headers=["id", "text"]).texts == ["a", "b"]
    with pytest.raises(InputError, match="line 1: The row names the columns"):
        read(write("b.csv", "id,text\n1,a\n"), headers=["id", "text"])


@pytest.mark.parametrize("text", ['say "a" twice', 'ends in "', 'a", b', '"a"\nb\\', 'a\n"b"'])
def test_backslash_escapes_stop_the_run_even_when_skipping(text, write, read, advice):
    rows = [["id", "text"], ["1", text], ["2", "C:\\temp"]]
    csv.writer(data := io.StringIO(), doublequote=False, escapechar="\\", quoting=csv.QUOTE_ALL).writerows(rows)
    path = write("a.csv", data.getvalue())
    offers = advice(path, on_error="skip")
    assert offers == [{"escape": "backslash"}, {"escape": "double"}]
    assert read(path, **offers[0]).texts == [text, "C:\\temp"]


def test_a_backslash_that_escapes_nothing_stays(write, read):
    path = write("a.csv", 'id,text\n1,C:\\temp\n2,"a\\"b"\n3,"c\\n"\n')
    assert read(path, escape="backslash").texts == ["C:\\temp", 'a"b', "c\\n"]
    assert read(path, escape="double", on_error="skip").texts == ["C:\\temp", "c\\n"]
    assert read(write("b.csv", 'text\n"a\\""b"\n"C:\\"\n')).texts == ['a\\"b', "C:\\"]


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv.gz", ";"), ("a.tsv.gz", "\t")])
def test_the_advice_on_stray_quotes(name, delimiter, write, read, advice):
    path = write(name, gzip.compress(f'id{delimiter}text\n1{delimiter}"Hi" she said\n'.encode()))
    assert read(path, **advice(path)[0]).texts == ['"Hi" she said']
