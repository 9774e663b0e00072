import json
import re
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from databundle import DataBundle, DataSet
from databundle.base.errors import InputError, UsageError
from databundle.loaders import load
from databundle.pipes import Where
from databundle.pipes.where.expression import conditions


def kept(expression, **columns):
    rows = list(map(str, range(len(next(iter(columns.values()))))))
    bundle = DataBundle(datasets={"train": DataSet({"text": rows, **columns})})
    return list(map(int, Where(expression).process(bundle)["train"]["text"]))


comparisons = st.sampled_from(["a < 1", "a >= b", "0 < b <= 1.5", "a in [0, 2]", "b not in (1,)", "2 != a", "a == b"])
expressions = st.recursive(
    comparisons,
    lambda inner: st.builds(str.format, st.sampled_from(["{} and {}", "{} or {}", "not {}", "({})"]), inner, inner),
    max_leaves=8,
)


@given(expressions)
def test_it_means_what_python_means(expression):
    rows = [{"a": a, "b": b} for a in range(3) for b in range(3)]
    expected = [number for number, row in enumerate(rows) if eval(expression, dict(row))]
    columns = {name: [row[name] for row in rows] for name in "ab"}
    assert kept(expression, **columns) == expected
    assert kept(expression, **{name: list(map(str, cells)) for name, cells in columns.items()}) == expected
    assert set.intersection(*(set(kept(part, **columns)) for part in conditions(expression))) == set(expected)


@pytest.mark.parametrize(
    ("expression", "cells", "expected"),
    [
        ("x >= 2", ["10", " 2.0", "1e-1", "", "NaN", None], [0, 1]),
        ("not x >= 2", [1, 2.5, float("nan"), None, "1"], [0, 4]),
        ("x == 9007199254740993", ["9007199254740993", "9007199254740992"], [0]),
        ("x", [True, False, "TRUE", "false"], [0, 2]),
        ("x == ''", ["", "a"], [0]),
        (r"x == 'it\'s and \d'", [r"it's and \d", "a"], [0]),
        ("'a' in x", [["a", None], ["ab"], [], "bab"], [0, 3]),
        ("x.y.z != 'a'", [{"y": {"z": "b"}}, {"y": {"z": "a"}}, {"y": 1}, {}], [0]),
        ("2 in x.y", [[{"y": 1}, {"y": 2}], [{"y": 1}]], [0]),
        ("x > '2020-01-31'", [date(2020, 2, 1), date(2020, 1, 31)], [0]),
        ("x in ['2020-01-31']", [date(2020, 2, 1), date(2020, 1, 31)], [1]),
        ("`x` == 1 OR x == 2", [1, 2, 3], [0, 1]),
    ],
)
def test_kinds_of_values(expression, cells, expected):
    assert kept(expression, x=cells) == expected


def test_parquet_numbers_are_compared_as_they_are_printed(tmp_path):
    columns = {"text": ["a"], "f": pa.array([0.7], pa.float32()), "d": [Decimal("0.1")]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert len(Where("f >= 0.7 and d == 0.1").process(load(tmp_path, optional_columns=["f", "d"]))["train"]) == 1


@pytest.mark.parametrize(
    ("expression", "cells"),
    [
        ("x >= 2", [2, "high"]),
        ("x != 'a'", ["a", 1]),
        ("x == 1", [1, True]),
        ("x", [True, 1]),
        ("x in ['a']", ["a", ["a"]]),
        ("'a' in x", ["a", 1]),
        ("'a' in x", [["a"], [1]]),
        ("text != '' or x == 1", [1, {"y": 1}]),
    ],
)
def test_a_value_of_the_wrong_kind_stops_the_run(expression, cells):
    with pytest.raises(InputError, match=r"row 2: 'x' is .* mend the record"):
        kept(expression, x=cells)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("", "expected a field or a value"),
        ("a = 1", "character 3.*Compare with =="),
        ("a == 'b", "never closed"),
        ("a > 1 && b", "Write and"),
        ("len(a) > 1", "no call"),
        ("a is None", "always dropped"),
        ("'a' == 'b'", "names no field"),
        ("a in [1, 'b']", "mixes"),
        ("(a > 1", "closing bracket"),
        pytest.param("(" * 5000 + "a" + ")" * 5000, "limit of 50", id="brackets"),
        pytest.param("not " * 5000 + "a", "limit of 50", id="nots"),
    ],
)
def test_bad_expressions(expression, message):
    with pytest.raises(UsageError, match=f"^In Where, .*{message}"):
        Where(expression)


def test_length_is_not_nesting():
    assert kept(" or ".join(f"x == {n}" for n in range(2000)), x=[1999, 2000]) == [0]
    assert kept("(" * 50 + "x" + ")" * 50, x=[False, True]) == [1]


def test_the_advice_for_a_field_that_was_not_loaded_works(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('{"text":"a","score":3,"meta":{"lang":"en"}}\n{"text":"b"}\n')
    where = Where("score > 2 and meta.lang == 'en'")
    with pytest.raises(UsageError) as refusal:
        where.process(load(path))
    advised = json.loads(re.search(r"optional_columns=(\[.*\])", str(refusal.value))[1].replace("'", '"'))
    assert where.process(load(path, optional_columns=advised))["train"]["text"] == ["a"]
    for options in ({"optional_columns": "meta.lnag"}, {"columns": "*"}):
        for read in (len, list, lambda dataset: dataset[0]):
            with pytest.raises(InputError, match=r"nearest is 'meta\.lang'"):
                read(Where("meta.lnag == 'en'").process(load(path, **options))["train"])
