import re
import sys
import unicodedata

import ftfy
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from ftfy import badness, chardata
from hypothesis import given, settings
from hypothesis import strategies as st

from databundle import DataBundle, DataSet
from databundle.arrays.batch import Batch, unrepaired
from databundle.arrays.ragged import Ragged
from databundle.base.errors import UsageError
from databundle.pipes import FixText
from databundle.pipes.fix_text import screen
from databundle.pipes.fix_text.pipe import CHANGED, PROFILES
from databundle.pipes.fix_text.rules import Rules, rules_for, to_re2
from databundle.recipe import reading
from databundle.recipe.recipe import Recipe, recipe_of

DEFAULT = ftfy.TextFixerConfig(explain=False)


def garbled(text, encoding):
    return text.encode().decode(encoding, errors="replace")


WORDS = ["é", "à la", "“q”", "’", "中", "ж", "😀", "ﬁ", "＆", "…", "\ufeff", "\u0301", "\u2028", "ü<"]
FRAGMENTS = [
    [garbled(word, encoding) for word in WORDS for encoding in [*chardata.CHARMAP_ENCODINGS, "cp1252"]],
    [garbled(garbled(word, "sloppy-windows-1252"), "latin-1") for word in WORDS] + ["í\xa0½", "À\x80", "Ã ", "Â "],
    [character for character in badness.BADNESS_RE.pattern if not character.isascii()],
    ["&", ";", "#", "amp;", "lt;", "&amp;", "&lt;", "&#13;", "&#10;", "&#27;", "&#x301;", "&#xd800;"],
    ["&#150;", "&Atilde;", "&copy;", "&EACUTE;", "&no;", "＆", "；", "＃"],
    ["<", "＜", ">", "\u0338", "\u037e", "\u212a"],
    ["\n", "\n", "\r", "\r\n", "\x85", "\u2028", "\u2029", "\f", "\v"],
    ["\x1b", "\x1b[", "[", "［", "31", "٣", "m", "\x1b[0m", "\0", "\x1a", "\x1c", "\x7f", "\x9d", "\ufeff", "\u206a"],
    [*"\u0301\u0303\u0323\u0327\u0344\u0898\u1100\u1161\u11a8\u0b47\u0b3e\u0958\u2000\u212b가かｶﾞﾟﾡￂ"],
    [*map(chr, [*chardata.LIGATURES, *chardata.WIDTH_MAP])],
    [*"‘’“”„ʼ\u3000\xa0"],
    [*"aAez  ?.\t", "plain words "],
    ["\ud83d", "\ude00", *WORDS],
]
fragments = st.one_of(*map(st.sampled_from, FRAGMENTS), st.characters())
texts = st.lists(fragments, max_size=16).map("".join)


def quickly(documents, config=DEFAULT):
    return screen.fix_quickly(Ragged.of_texts(documents, "surrogatepass"), config).texts()


def bundle_of(**columns):
    return DataBundle(datasets={"train": DataSet(Recipe.of([Batch(pa.record_batch(columns))]))})


def stage_of(pipe):
    return recipe_of(pipe.process(bundle_of(text=["a"]))["train"]).steps[0]


@pytest.fixture
def sent_to_ftfy(monkeypatch):
    from databundle.pipes.fix_text import bounded

    sent, fix_text = [], bounded.fix_text
    monkeypatch.setattr(bounded, "fix_text", lambda text, *rest: sent.append(text) or fix_text(text, *rest))
    return sent


@pytest.mark.parametrize("profile", PROFILES)
@settings(max_examples=4 * settings().max_examples)
@given(st.lists(texts, max_size=6))
def test_equals_ftfy(profile, documents):
    config = DEFAULT._replace(**PROFILES[profile])
    assert quickly(documents, config) == [ftfy.fix_text(text, config) for text in documents]


@settings(max_examples=2 * settings().max_examples)
@given(st.lists(texts, max_size=6), st.integers(1, 12))
def test_equals_ftfy_in_pieces_and_past_its_line_limit(documents, limit):
    config = DEFAULT._replace(max_decode_length=limit)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DATABUNDLE_BATCH_BYTES", "1")
        assert quickly(documents, config) == [ftfy.fix_text(text, config) for text in documents]


@pytest.mark.parametrize(
    ("text", "fixed"),
    [
        ("＆amp；", "&"),
        ("&am\0p;", "&"),
        ("&amp\u037e", "&"),
        ("A\u0303©", "é"),
        ("Ã\ufeff©", "é"),
        ("\x1b［0mx", "x"),
        ("e\0\u0301", "é"),
        ("ｶﾞ", "ガ"),
        ("ŉ", "'n"),
        ("a\r\nb\r\0\nc\r", "a\nb\n\nc\n"),
        ("&lt;\n&amp; <\n&amp;", "<\n&amp; <\n&amp;"),
        ("＜\n&amp;", "<\n&"),
        ("&amp;\r<", "&amp;\n<"),
    ],
)
def test_fixes_that_depend_on_each_other(text, fixed):
    assert quickly([text, "\n&amp;"]) == [fixed, "\n&"]
    assert ftfy.fix_text(text) == fixed


def test_a_line_break_does_not_span_documents():
    assert quickly(["a\r", "\n’"]) == ["a\n", "\n'"]


def test_a_tag_does_not_reach_the_next_document_across_pieces(monkeypatch):
    monkeypatch.setenv("DATABUNDLE_BATCH_BYTES", "1")
    for padding in range(12):
        tagged = "<\n" + "&lt;\n" * 9 + "\n" * padding
        assert quickly([tagged, "&lt;\n" * 9], DEFAULT._replace(max_decode_length=5)) == [tagged, "<\n" * 9]


def test_every_character_that_any_unicode_version_may_normalize():
    everything = [chr(code) for code in range(0x20000) if unicodedata.category(chr(code)) != "Cs"]
    by_arrow = pc.utf8_normalize(pa.array([f"\u0345{character}\u0334" for character in everything]), "NFD")
    documents = [
        text
        for character, decomposed in zip(everything, by_arrow.to_pylist(), strict=True)
        if not unicodedata.is_normalized("NFKD", character) or decomposed[:2] != f"\u0345{character}"
        if not "가" < character < "힣"
        for text in (character, f"e\u0301{character}\u0323", unicodedata.normalize("NFD", character))
    ]
    assert quickly(documents) == list(map(ftfy.fix_text, documents))


def test_a_line_past_the_real_limit_is_cut_where_ftfy_cuts_it():
    filler = "é" + "x" * (DEFAULT.max_decode_length - 2)
    assert quickly([filler + "\r\n", filler + "e\u0301"]) == [filler + "\n\n", filler + "e\u0301"]


def test_only_hard_lines_reach_ftfy(sent_to_ftfy):
    text = "plain\r\n“中文，” café e\u0301 ﬁ\0\nR&D\nsÃ³\n&amp;\n<p>&amp;\n"
    assert quickly([text]) == ['plain\n"中文," café é fi\nR&D\nsó\n&\n<p>&amp;\n']
    assert sent_to_ftfy == ["sÃ³\n", "&amp;\n"]


def test_a_release_with_an_unknown_fix_gets_all_the_text(sent_to_ftfy):
    class Newer(ftfy.TextFixerConfig):
        _fields = (*ftfy.TextFixerConfig._fields, "fix_spelling")

    assert rules_for.__wrapped__(Newer()) is None
    assert quickly(["plain", "ｘ²"], DEFAULT._replace(normalization="NFKC")) == ["plain", "x2"]
    assert sent_to_ftfy == ["plain", "ｘ²"]


def test_the_screen_follows_ftfys_tables(monkeypatch):
    monkeypatch.setitem(chardata.LIGATURES, ord("æ"), "ae")
    monkeypatch.setattr(screen, "rules_for", Rules)
    monkeypatch.setitem(chardata.LIGATURES, ord("ö"), "oe")
    assert quickly(["Cæsar", "scho\u0308n"]) == ["Caesar", "schoen"]


@pytest.mark.parametrize("pattern", [r"é\b", r"[\w]", r"(?<!a)b", r"a$", r"(?i)é", r"\d"])
def test_a_pattern_that_re2_might_misread_matches_everything(pattern):
    assert to_re2(re.compile(pattern)) == ""


@pytest.mark.parametrize("pattern", [r"\s", r"\w"])
def test_translated_classes_hold_all_that_pythons_do(pattern):
    members = Ragged.of_texts(re.findall(pattern, "".join(map(chr, range(sys.maxunicode + 1)))))
    assert members.search(to_re2(re.compile(pattern)), np.ones(len(members), bool)).all()


def test_the_encoding_profile_leaves_valid_text_alone():
    valid = "“你好，世界！” &amp; ﬁ e\u0301\r\n\x1b[0m"
    batch = Batch(pa.record_batch({"text": [valid, "sÃ³\n" + valid]}))
    assert stage_of(FixText("encoding"))(batch)["text"].to_pylist() == [valid, "só\n" + valid]


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(
    ("column", "fixed", "changed"),
    [
        (pa.array(["ﬁ", "’", None, "", "a"]).slice(1), ["'", None, "", "a"], 1),
        (pa.array(["’", "’"]).dictionary_encode(), ["'", "'"], 2),
        (pa.array([["ﬁ"], ["’", "<", "&lt;"], None, [], [None, "a"]])[1:], [["'", "<", "<"], None, [], [None, "a"]], 1),
        (pa.array([[], []]), [[], []], 0),
        (pa.nulls(2), [None, None], 0),
        (pa.array([], pa.large_string()), [], 0),
    ],
)
def test_shapes_of_column(column, fixed, changed, plain):
    stage = stage_of(FixText())
    batch = (stage.plain() if plain else stage)(Batch(pa.record_batch({"text": column})))
    assert batch["text"].to_pylist() == fixed
    assert batch.counts["text", CHANGED] == changed


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("shape", [lambda text: text, lambda text: text and [text]])
def test_lone_surrogates_are_repaired(profile, shape):
    raw = "Ã© \ud83d\nÃ©"
    columns = {
        "text": [shape("stand-in"), shape("fine")],
        unrepaired("text"): [shape(raw.encode(errors="surrogatepass")), None],
    }
    batch = stage_of(FixText(profile))(Batch(pa.record_batch(columns)))
    assert batch.rows.to_pydict() == {"text": [shape("é \ufffd\né"), shape("fine")]}
    assert batch.counts["text", CHANGED] == 1


@pytest.mark.parametrize("num_proc", [1, 2])
def test_a_huge_document_keeps_its_tag_across_pieces(num_proc):
    lines = ("x" * 999 + "\n") * 5500
    text = f"&amp; sÃ³ “a”\n{lines}&amp;\n<{lines}&amp; sÃ³ “a”"
    bundle = FixText(new_field_name="fixed", num_proc=num_proc).process(bundle_of(text=["", text, "&amp;"]))
    (batch,) = reading.batches(recipe_of(bundle["train"]))
    assert batch["fixed"].to_pylist() == ["", f'& só "a"\n{lines}&\n<{lines}&amp; só "a"', "&"]
    assert batch["text"][1].as_py() == text


def test_the_description_rebuilds_the_pipe():
    description = stage_of(FixText("encoding", new_field_name="fixed", num_proc=2)).describe()
    assert description["ftfy"] == ftfy.__version__
    assert stage_of(FixText(**description["arguments"])).describe() == description != stage_of(FixText()).describe()


def test_wrong_arguments_are_named():
    with pytest.raises(UsageError, match=r"no ftfy profile 'all'.*encoding"):
        FixText("all")
    with pytest.raises(UsageError, match="No split has the field 'body'"):
        FixText(field_name="body").process(bundle_of(text=["a"]))
    with pytest.raises(UsageError, match="'text' holds int64"):
        stage_of(FixText())(Batch(pa.record_batch({"text": [1]})))
