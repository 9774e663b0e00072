import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from databundle.arrays.batch import Source, unrepaired
from databundle.base.errors import InputError, RecordError
from databundle.loaders import limits
from databundle.loaders.conventions import Conventions
from databundle.loaders.cutting import Options, Piece
from databundle.loaders.formats import json_array, jsonl
from databundle.loaders.neox import NeoX

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text('a"\\\n[]{},é\u2028😀\0 '),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["text", "a", "b"]), inner),
    max_leaves=5,
)


def both_ways(lines, keys=("text",), conventions=None):
    """Whether the fast path took the lines. If so, it must agree with the plain one."""
    chosen = Options(conventions or Conventions(), keys=keys)
    halves = [lines[:1], lines[1:]]
    pieces = [
        Piece(None, Source(str(n)), b"".join(line + b"\n" for line in half), first_line=5)
        for n, half in enumerate(halves)
    ]
    if (fast := jsonl.parse_with_arrow(pieces, chosen)) is None:
        return False
    plain = jsonl.parse_plainly(pieces, chosen)
    assert (fast.rows.to_pylist(), fast.bad) == (plain.rows.to_pylist(), plain.bad)
    return True


@given(st.lists(st.tuples(st.text(), values), min_size=1), st.booleans(), st.booleans(), st.booleans())
def test_arrow_takes_clean_lines_and_agrees_with_python(rows, ascii_only, lists, neox):
    records = [{"text": [text, ""][: len(text)] if lists else text, "a": {"b": text}, "c": c} for text, c in rows]
    lines = [json.dumps(record, ensure_ascii=ascii_only).encode() for record in records]
    assert both_ways([*lines, b"", *lines], ("text", "a.b"), NeoX() if neox else None)


LONG = b'n\\\\\\"' * 20 + b"\\\\"
TRAPS = [
    *(b"nan", b"0" + b"1" * 30, b"n", b"null0", b'{"\\q%b":1}' % LONG, b'{"\\q%b" :1}' % LONG, b'["%b",none]' % LONG),
    *(b"Inf", b"NaN", b"-Infinity", b"01", b"1.", b"1e999", b"-", b"9" * 5000, b"tru", b"nulll", b"[1,]", b"{,}"),
    *(b'"\\udc00"', b'"\\ud800"', b'"\\ud83d\\ude00"', b'"\xff"', b'"\xed\xa0\x80"', b'"\\q"', b'"\t"', b'"\\u12"'),
    *(b"[" * 300 + b"]" * 300, b'1}{"text":"b"', b'1}\n{"text":"b"', b"{}\n", b'1,"text":"b"', b"null", b"[null]"),
    *(b'{"\\q":1}', b'{"\\udc00":1}', b'"a"\x0c', b'"a"\0', b'"a"}', b'"a" "b"', b'"a"} ,{', b'["a",["b"]]', b'"a"}]{'),
]


@pytest.mark.parametrize(
    "form", [b'{"text":%b}', b'{"text":"a","x":%b}', b'{"x":[{"y":%b}],"text":"a"}', b'{"text":"' + LONG + b'","x":%b}']
)
def test_arrow_accepts_nothing_that_python_reads_differently(form):
    taken = [both_ways([b'{"text":"a"}', *(form % trap).split(b"\n")]) for trap in TRAPS]
    assert any(taken) and not all(taken)
    assert not both_ways([b'{"text":"a"}{"text":"b"}', b'{"text":"c","x":{}', b"}"])


@pytest.mark.parametrize(
    "line",
    [
        b'{"text":"a\\n\\u00e9"}',
        b'{"x":[null,-10.5e1,{"y":true}],"text":"a"}',
        b'{"text":"a","x\\"":"' + b"b" * 64 + b'\\\\"}',
    ],
    ids=["the text", "other values", "a long string"],
)
def test_arrow_agrees_with_python_on_damaged_lines(line):
    """One byte changes, at each place in turn. Arrow must take some such lines, and none that Python refuses."""
    news = [b"", *(bytes([byte]) for byte in b'"\\{}[],: \nn0e-\xff')]
    chance, places = random.Random(line), [at for at in range(len(line)) if line[at - 1 : at + 2] != b"bbb"]
    damaged = {line[:at] + new + line[at + chance.randrange(2) :] for at in places for new in chance.sample(news, 6)}
    taken = {each for each in damaged - {line} if both_ways([b'{"text":"a"}', *each.split(b"\n")])}
    assert 10 <= len(taken) <= len(damaged) - 50
    assert all(isinstance(json.loads(each)["text"], str) for each in taken)


@settings(max_examples=2 * settings().max_examples)
@given(st.lists(values), st.sampled_from([None, 1]), st.integers(1, 9))
def test_an_array_becomes_its_elements_wherever_the_blocks_end(elements, indent, size):
    data = json.dumps(elements, indent=indent, ensure_ascii=False).replace("Infinity", "1e999").encode() + b" \n"
    lines = b"".join(json_array._as_lines([data[at : at + size] for at in range(0, len(data), size)], Source("a")))
    assert [json.loads(line) for line in lines.split(b"\n") if line.strip()] == elements


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('[\n"a",\n"b\n"]', "line 3: bad JSON: a string is not closed"),
        ('["a"]\n\n["b"]', "line 3: bad JSON: the array ends before the file does"),
        ('["a"}', "line 1: bad JSON"),
        ('["a", {"text": 1}]', "row 2: 'text' is a number"),
    ],
)
def test_a_bad_array_names_its_place(data, message, write, read, any_batches):
    with pytest.raises(InputError, match=message):
        read(write("a.json", data))


BAD = {
    b'{"text": "a"': ("bad JSON", "Bad JSON: Expecting ',' delimiter at character 13"),
    b'{"Text": "a", "id": 1}': ("missing key", "keys found are: 'Text', 'id'. Did you mean json_keys.*Text"),
    b'{"text": null}': ("not text", "'text' is null"),
    b'{"text": 7}': ("not text", "'text' is a number"),
    b'{"text": ["a", 1]}': ("not text", "a list with other things"),
    b'{"text": {"body": "a"}}': ("not text", "json_keys.*text.body"),
    b"[1]": ("not text", "format=.json"),
    b'{"text": "\\ud800"}': ("lone surrogate", "FixText.* repairs"),
    b'{"text": "caf\xe9"}': ("invalid bytes", r"Byte 14 of the line \(0xe9\).*with encoding"),
    b'{"text": "a", "x": ' + b"[" * 200 + b"]" * 200 + b"}": ("nested too deeply", "limit of 200 levels"),
    b"[" * 5_000: ("nested too deeply", "limit of 200 levels"),
}


@pytest.mark.parametrize("line", BAD, ids=range(len(BAD)))
def test_a_bad_record_stops_the_run_at_its_true_line_or_is_skipped(line, write, read, small_batches):
    good = b'{"text": "%b"}\r\n\n' % (b"a" * 400)
    path = write("a.jsonl", good * 50 + line + b"\n" + good)
    reason, message = BAD[line]
    with pytest.raises(RecordError, match=rf"a\.jsonl, line 101: .*{message}"):
        read(path)
    result = read(path, on_error="skip")
    assert result.reasons == [(101, reason)]
    assert result.lines == [*range(1, 100, 2), 102]


def test_max_errors_is_exact(write, read):
    path = write("a.jsonl", '"a"\n?\n?\n')
    assert read(path, on_error="skip", max_errors=2).texts == ["a"]
    with pytest.raises(RecordError, match=r"line 3.*max_errors"):
        read(path, on_error="skip", max_errors=1)


def test_a_lone_surrogate_travels_with_its_row_beside_other_files(write, tmp_path):
    from databundle.loaders import load
    from databundle.recipe.recipe import recipe_of

    write("a.jsonl", '{"text": "a\\ud83d"}\n"b"')
    write("b.txt", "c")
    write("c.jsonl", '{"text": ["d", "e"]}')
    (chunk,) = recipe_of(load(tmp_path)["train"]).partitions[0].chunks()
    batch = chunk.read()
    assert batch["text"].to_pylist() == [["a\ufffd"], ["b"], ["c"], ["d", "e"]]
    assert batch[unrepaired("text")].to_pylist() == [[b"a\xed\xa0\xbd"], None, None, None]


def test_several_dotted_and_literal_keys(write, read, any_batches):
    path = write("a.jsonl", '{"q": "", "m": {"a": "1"}}\n{"q": "2020-01-01", "m.a": "2", "m": 5}\n')
    result = read(path, json_keys=["q", "m.a"])
    assert (result["q"], result["m.a"]) == (["", "2020-01-01"], ["1", "2"])


def test_columns_keep_their_types(write, read, any_batches):
    path = write("a.jsonl", '{"text": "a", "label": 1, "m": {"on": "2020-01-01"}}\n{"text": "b", "label": 0, "z": [2]}')
    assert read(path, columns="label")["label"] == [1, 0]
    assert read(path, columns={"m.on": "day"}, on_error="skip")["day"] == ["2020-01-01"]
    everything = read(path, columns="*")
    assert everything.recipe.fields() == ["text", "label", "m", "z"]
    assert everything["z"] == [None, [2]]


@pytest.mark.parametrize(
    ("name", "start", "split", "place"),
    [
        ("a.jsonl", '"a"\n' * 3000 + '"', None, "line 3001: "),
        ("a.json", '["a", "', None, "row 2: "),
        ("a.txt", "", None, "a.txt: "),
        ("a.txt", "a\n", "line", "line 2: "),
        ("a.csv", 'text\na\n"', None, "line 3: "),
        ("a.dat", "0000000000099999", None, "document 1: "),
    ],
    ids=range(6),
)
def test_a_record_over_the_limit_is_refused(name, start, split, place, write, read, monkeypatch, small_batches):
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 4000)
    with pytest.raises(InputError, match=place + "a record is larger than the limit"):
        read(write(name, start + "x" * 30_000), split_docs=split, on_error="skip")
