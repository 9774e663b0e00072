"""Text on which ftfy itself takes quadratic time."""

import json
import unicodedata

import ftfy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from databundle import DataBundle, DataSet
from databundle.base.errors import InputError
from databundle.pipes import FixText

TOO_DEEP = {
    "mojibake": "Â" * 3000 + "©",
    "mojibake within other text": "中 Ã" + "ƒ" * 3000 + "©",
    "numbered entities": "&" + "#38;" * 3000,
}
NESTS = st.integers(0, 40).map(lambda depth: "&" + "amp;" * depth)
PIECES = st.sampled_from(
    ["lt;", "Atilde;", "copy;", "#x301;", "#38;", "amp", ";", "Ã", "©", "Â", "\0", "e", " ", "＆", "\x1b["]
)


def fixed(texts):
    return list(FixText(num_proc=1).process(DataBundle(datasets={"a": DataSet({"text": texts})}))["a"]["text"])


@settings(max_examples=2 * settings().max_examples)
@given(st.lists(st.lists(NESTS | PIECES, max_size=8).map("".join), min_size=1, max_size=5))
def test_skipping_layers_of_ampersands_equals_ftfy(texts):
    assert fixed(texts) == list(map(ftfy.fix_text, texts))


def test_nested_ampersands_take_a_few_passes(monkeypatch):
    passes, unescape = [], ftfy.fixes._unescape_fixup
    monkeypatch.setattr(ftfy.fixes, "_unescape_fixup", lambda match: passes.append(1) or unescape(match))
    assert fixed(["a &" + "amp;" * 3000 + "lt; b &" + "amp;" * 1000]) == ["a < b &"]
    assert 0 < len(passes) < 30


@pytest.mark.parametrize("pair", ["\u0301\u0323", "\u0301\0\u0323", "&#x301;&#x323;", "\u0f73\u0f71"])
def test_python_is_never_left_to_sort_a_long_run_of_marks(pair, monkeypatch):
    text = "a" + pair * 1000
    expected, normalize, long = ftfy.fix_text(text), unicodedata.normalize, []
    fixed(["e\u0301"])
    monkeypatch.setattr(unicodedata, "normalize", lambda form, text: long.append(text) or normalize(form, text))
    assert fixed([text]) == [expected]
    assert {unicodedata.is_normalized("NFD", text) for text in long if len(text) > 256} == {True}


@pytest.mark.parametrize("kind", TOO_DEEP)
def test_deep_nesting_is_refused_with_its_place_and_a_remedy(cli, corpus, kind):
    path, _ = corpus(["fine", "", "sÃ³\n" + TOO_DEEP[kind], "fine"])
    command = ["preprocess", "--input", path, "--tokenizer", "byte"]
    status, _, err = cli(*command, "--ftfy")
    assert status == 1
    assert all(part in err for part in ("corpus.jsonl", "line 3", "32 passes", "leave out --ftfy"))
    assert cli(*command).status == 0


def test_the_right_row_is_blamed_among_lists_and_pieces(tmp_path, monkeypatch):
    from databundle.arrays.ragged import Ragged
    from databundle.base.errors import RowError
    from databundle.loaders import load
    from databundle.pipes.fix_text import screen

    path = tmp_path / "lists.jsonl"
    path.write_text("".join(json.dumps({"text": row}) + "\n" for row in (["a", "b", "c"], ["d", TOO_DEEP["mojibake"]])))
    with pytest.raises(InputError, match="line 2"):
        list(FixText().process(load(path))["train"]["text"])
    monkeypatch.setenv("DATABUNDLE_BATCH_BYTES", "1")
    texts = Ragged.of_texts(["", "a\n" * 20000, "", "b\n" * 20000 + TOO_DEEP["mojibake"], "c"])
    for fix in (screen.fix_quickly, screen.fix_plainly):
        with pytest.raises(RowError) as failure:
            fix(texts, ftfy.TextFixerConfig(explain=False, max_decode_length=4000))
        assert failure.value.row == 3


def test_nesting_below_the_limit_equals_ftfy():
    texts = ["Â" * 300 + "©", "&" + "#38;" * 200, "\x1b[" * 200 + "m" * 200]
    assert fixed(texts) == list(map(ftfy.fix_text, texts))


def test_a_long_line_is_refused_after_a_few_passes_unless_its_mojibake_is_shallow(monkeypatch):
    shallow = "día “so” " * 2000
    for _ in range(4):
        shallow = shallow.encode().decode("latin-1")
    assert fixed([shallow]) == ['día "so" ' * 2000]
    lengths, possible = [], ftfy.chardata.possible_encoding

    def watched(text, encoding):
        lengths.append(len(text) if encoding == "ascii" else 0)
        assert sum(length > 30_000 for length in lengths) < 10
        return possible(text, encoding)

    monkeypatch.setattr(ftfy.chardata, "possible_encoding", watched)
    with pytest.raises(InputError, match="32 passes"):
        fixed(["Â" * 40_000 + "©"])
