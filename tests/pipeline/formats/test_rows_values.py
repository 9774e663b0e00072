"""Source values on their way through JSON, and the joining of Parquet files."""

import io
import json
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from databundle import DataBundleError, write
from databundle.arrays.cells import to_column
from databundle.arrays.json_cells import JSON, CellType, common_type, json_of, parsed
from databundle.base.storage import Sink
from databundle.formats import thrift
from databundle.formats.parquet import Parquet
from databundle.loaders import load

texts = st.text() | st.text('"\\\n\x00\x1f\x7f\u2028é')
scalars = [texts, st.integers(), st.integers(-9, 9), st.booleans(), st.floats(allow_nan=False, allow_infinity=False)]
values = st.recursive(
    st.one_of(st.none(), *scalars),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)
alike = st.one_of(
    st.lists(st.none() | cell, min_size=1, max_size=4) for each in scalars for cell in (each, st.lists(each))
)
columns = alike | st.lists(values, min_size=1, max_size=3)


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else (value, isinstance(value, bool))


@given(columns)
def test_cells_are_spelled_as_python_spells_them(cells):
    expected = [json.dumps(cell, ensure_ascii=False, separators=(",", ":")) for cell in cells]
    assert json_of(to_column(cells), "a").to_pylist() == expected


@given(st.lists(columns, min_size=1, max_size=3))
def test_the_common_type_changes_no_value(batches):
    spelled = [(column := to_column(cells), json_of(column, "a")) for cells in batches]
    kind = common_type(CellType.of(*each) for each in spelled)
    for cells, (_, text) in zip(batches, spelled, strict=True):
        found = parsed(text, kind).to_pylist()
        assert without_nulls(list(map(json.loads, found)) if kind == JSON else found) == without_nulls(cells)


@pytest.mark.parametrize(
    ("batches", "expected"),
    [
        ([[None], [1], [0.5]], pa.float64()),
        ([[1, 0.5]], pa.float64()),
        ([[None]], pa.string()),
        ([[2**60], [1]], pa.int64()),
        ([[[]], [["a"]]], pa.list_(pa.string())),
        ([[{"a": 1}], [{"b": "x"}, {"a": 2}]], pa.struct({"a": pa.int64(), "b": pa.string()})),
        ([[2**60 + 1], [0.5]], JSON),
        ([[2**60 + 1, 0.5]], JSON),
        ([[1], ["1"]], JSON),
        ([[1, True]], JSON),
        ([[{}]], JSON),
        ([["\ud800"]], JSON),
    ],
)
def test_common_types(batches, expected):
    assert common_type(CellType.of(each, json_of(each, "a")) for each in map(to_column, batches)) == expected


def test_the_types_of_a_parquet_source_are_kept(tmp_path):
    table = pa.table(
        {
            "text": ["a", "b"],
            "when": pa.array([datetime(2020, 1, 2, 3, 4, 5, 6, UTC), None], pa.timestamp("us", "UTC")),
            "days": [[date(2020, 1, 2)], []],
            "price": [Decimal("1.50"), None],
            "score": pa.array([0.1, None], pa.float32()),
            "small": pa.array([1, None], pa.int8()),
            "raw": [b"\xff", b""],
        }
    )
    pq.write_table(table, source := tmp_path / "in.parquet")
    bundle = load(source, columns=table.column_names)
    (path,) = write(bundle, tmp_path / "a", "parquet", columns=table.column_names[:-1]).paths
    assert pq.read_table(path + ".parquet") == table.drop_columns("raw")
    with pytest.raises(DataBundleError, match=r"in.parquet, row 1.*'raw' cannot be written.*bytes"):
        write(bundle, tmp_path / "b", "parquet", columns="raw")


def test_mixed_values_are_stored_as_json_with_a_warning(cli, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"text": "a", "id": 1}\n{"text": "b", "id": "1"}\n')
    outcome = cli("preprocess", "--input", "in.jsonl", "--output-format", "parquet", "--columns", "id")
    assert "'id' have no Parquet type in common" in outcome.err
    assert pq.read_table("in_00000_text.parquet")["id"].to_pylist() == ["1", '"1"']


def test_numbers_that_json_lacks_become_null_and_are_counted(cli, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"text": "a", "x": {"a": [NaN, 0.5, -Infinity], "b": ":NaN"}}\n')
    outcome = cli("preprocess", "--input", "in.jsonl", "--output-format", "jsonl", "--columns", "x")
    assert "NaN or infinity written as null (x): 2" in outcome.out
    assert (tmp_path / "in_00000_text.jsonl").read_text() == '{"text":"a","x":{"a":[null,0.5,null],"b":":NaN"}}\n'


@pytest.mark.parametrize(
    ("vocabulary", "step", "lengths", "is_quick"),
    [
        (5, 1, [1, 7, 1, 1, 300], True),
        (5, 1, [8, 8], True),
        (65_536, 1, [70_001, 1], True),
        (65_537, 2, [70_001, 2], True),
        (65_537, 1, [70_001, 2], False),
        (5, 1, [9, 0, 9], False),
    ],
)
def test_our_pages_of_ids_read_as_arrows_do(tmp_path, vocabulary, step, lengths, is_quick):
    ids = (np.arange(sum(lengths)) % len(used := np.arange(0, vocabulary, step))).astype(np.int32)
    column = pa.ListArray.from_arrays(np.cumsum([0, *lengths]), used[ids[::-1]].astype(np.int32))
    table = pa.table({"ids": column, "again": column, "text": list(map(str, lengths))})
    with Sink(file := str(tmp_path / "joined")) as sink:
        Parquet().join(iter([Parquet().encode(table, table.schema)] * 2), sink)
    assert pq.read_table(file, page_checksum_verification=True) == pa.concat_tables([table] * 2)
    assert ("RLE_DICTIONARY" in pq.read_metadata(file).row_group(1).column(0).encodings) == is_quick


@pytest.mark.parametrize("count", [1, 14, 15, 200])
def test_joined_groups_are_the_file_that_arrow_writes(tmp_path, count):
    def file_of(rows):
        pq.write_table(rows, sink := pa.BufferOutputStream(), row_group_size=2, write_page_index=False)
        return sink.getvalue()

    def parts(data):
        end = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
        footer = thrift.read_struct(io.BytesIO(data[end:]))
        assert thrift.encoded_struct(footer) == data[end:-8]
        for group in footer[4][1][1]:
            group.pop(7, None)  # The ordinal, which is optional.
        return data[:end], footer

    table = pa.table({"ids": [[n, -n] for n in range(2 * count)], "text": list("ab") * count})
    with Sink(str(tmp_path / "joined")) as sink:
        Parquet().join((file_of(table[n : n + 2]) for n in range(0, len(table), 2)), sink)
    assert parts((tmp_path / "joined").read_bytes()) == parts(file_of(table).to_pybytes())
