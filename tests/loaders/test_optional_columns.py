import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from databundle.arrays.batch import Source
from databundle.arrays.cells import to_cells
from databundle.loaders import load
from databundle.loaders.conventions import Conventions
from databundle.loaders.cutting import Options, Piece
from databundle.loaders.formats import jsonl
from databundle.recipe.recipe import recipe_of


def both_ways(lines, optional):
    """Whether the fast path took the lines. If so, it must give the plain one's values, of the same types."""
    options = Options(Conventions(), optional=optional)
    pieces = [Piece(None, Source("a"), b"".join(line + b"\n" for line in lines))]
    if (fast := jsonl.parse_with_arrow(pieces, options)) is None:
        return False
    plain = jsonl.parse_plainly(pieces, options)
    assert (fast.fields, fast.bad) == (plain.fields, plain.bad)
    for name in fast.fields:
        assert [(type(cell), cell) for cell in to_cells(fast[name])] == [
            (type(cell), cell) for cell in to_cells(plain[name])
        ]
    return True


numbers = st.integers(-(2**52), 2**52) | st.floats(-1e15, 1e15)
kinds = [numbers, st.booleans(), st.text() | st.just("2020-01-01"), st.lists(st.text(), max_size=2)]


@given(st.sampled_from(kinds).flatmap(lambda kind: st.lists(kind | st.none() | st.just(...), min_size=1)))
def test_arrow_takes_columns_of_one_kind(cells):
    records = [{"text": "a"} | ({} if cell is ... else {"meta": {"x": cell, "y": "b"}}) for cell in cells]
    assert both_ways([json.dumps(record).encode() for record in records], ("meta.x", "absent", "meta.y"))


VALUES = [
    *(b"1", b"-0", b"1.0", b"1e2", b"0.1", b"1e-999", b"1e999", b"9007199254740993", b"9" * 19, b"9" * 700, b"007"),
    *(b"nan", b"NaN", b"Inf", b"null", b"true", b'"1"', b'""', b'"\\udc00"', b'"\\ud800"', b'"\xff"', b"[]", b"[null]"),
    *(b'["a",null]', b'[["a"]]', b"[1]", b"{}", b'{"y":1}', b'[{"y":1}]', b'1,"x":2', b'null,"x":2', b'1,"x":null'),
]
FORMS = [b'"x":%b', b'"\\u0078":%b', b'"x":{"y":%b}', b'"x.y":%b', b'"x":{"y":null},"x.y":%b', b'"x":{"y":1},"x":%b']


@pytest.mark.parametrize(("optional", "forms"), [(("x",), FORMS[:2]), (("x.y",), [*FORMS[2:], FORMS[0]])])
def test_arrow_accepts_nothing_that_python_reads_differently(optional, forms):
    firsts = [forms[0] % value for value in (b"1", b"0.5", b'"a"', b'["a"]', b"null")]
    pairs = [(first, form % value) for first in firsts for form in forms for value in VALUES]
    taken = [both_ways([b'{"text":"a",%b}' % each for each in pair], optional) for pair in pairs]
    assert any(taken) and not all(taken)


@pytest.mark.parametrize("optional", [("x", "x.y"), ("text.x",), ("x.y.z", "x.y")])
def test_one_key_may_lie_in_another(optional):
    assert not both_ways([b'{"text":"a","x":{"y":{"z":1}}}'], optional)


def test_every_format_gives_none_for_what_it_lacks(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text":"a","m":{"x":"1"}}\n{"text":"b"}\n"c"\n')
    (tmp_path / "b.csv").write_text("text,m.x\nd,2\n")
    (tmp_path / "c.csv").write_text("text\ne\n")
    pq.write_table(pa.table({"text": ["f"], "m": [{"x": "3"}]}), tmp_path / "d.parquet")
    pq.write_table(pa.table({"text": ["g"]}), tmp_path / "e.parquet")
    (tmp_path / "f.txt").write_text("h")
    dataset = load(sorted(tmp_path.iterdir()), optional_columns=["m.x", "text"])["train"]
    again = load(**recipe_of(dataset).origin.arguments)["train"]
    assert dataset["text"] == list("abcdefgh")
    assert list(dataset["m.x"]) == list(again["m.x"]) == ["1", None, None, "2", None, "3", None, None]
