"""Masks of spans against tokenizers' own offsets, read as transformers reads them."""

import base64
import json
import random
from functools import cache

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from databundle.arrays.ragged import Ragged
from databundle.base.errors import RowError, UsageError
from databundle.tokenizers import Tokenizer, load_tokenizer, spans
from databundle.tokenizers.conversion import _PATTERNS, added_token
from databundle.tokenizers.spans import Spans, encode_spans

from .test_current_models import BYTES, PARTS, byte_level, gemma
from .test_engines import made

HAS_OFFSETS = not hasattr(tokenizers, "CompiledTokenizer")
needs_offsets = pytest.mark.skipif(not HAS_OFFSETS, reason="tokenizers 1.0 gives no offsets")

SMOL = "HuggingFaceTB/SmolLM2-135M"
BPE = [SMOL, "20B", "Qwen 3.5", "Gemma 3", "llama2", "metaspace", "Phi 3", "swallowing", "prefix"]
PIECES = [
    *("a", "the", "Word", " of", " the", "7", "2024", "'s", ".", ",", "é", "я", "中", "，", "😀", "\U0001fae8", "▁"),
    *(
        " ",
        " ",
        " ",
        "  ",
        " " * 25,
        "\n",
        "\n\n",
        "\r\n",
        "\t",
        "\u00a0",
        "e\u0301",
        "\u1100\u1161",
        "\u212a",
        "\u095b",
    ),
    *("<|endoftext|>", "<|im_end|>", "<s>", "</s>", "<eos>", "<b>", "[SEP]"),
]
# Texts as stretches that lie in turn outside and inside a span.
STRETCHES = st.lists(st.lists(st.lists(st.sampled_from(PIECES), max_size=8).map("".join), max_size=6), max_size=5)


@cache
def named(name):
    if name in ("llama2", "metaspace"):
        source = made(name)
    elif name == "Phi 3":
        definition = json.loads(made("llama2"))
        definition["added_tokens"][2]["rstrip"] = True
        source = json.dumps(definition)
    elif name == "Gemma 3":
        source = gemma(3)
    elif name == "Qwen 3.5":
        source = byte_level(PARTS[name])
    elif name in ("swallowing", "prefix"):
        splitter = BYTES | {"use_regex": True, "add_prefix_space": name == "prefix"}
        parts = {"pre_tokenizer": splitter, "post_processor": BYTES | {"add_prefix_space": True}}
        definition = json.loads(byte_level(parts))
        size = len(definition["model"]["vocab"])
        definition["added_tokens"] += [added_token("<s>", size) | {"lstrip": True}]
        definition["added_tokens"] += [added_token("</s>", size + 1) | {"rstrip": True}]
        source = json.dumps(definition)
    else:
        return load_tokenizer(name)
    return Tokenizer(name, "tokenizers", source, {})


def spans_of(stretches):
    edges = [len("".join(stretches[:count])) for count in range(1, len(stretches) + 1)]
    return list(zip(edges[::2], edges[1::2], strict=False))


def marked(tokenizer, rows, as_text=None, **options):
    """For each text, its ids and their mask."""
    texts = Ragged.of_texts(map("".join, rows))
    as_text = as_text and Spans.of_characters(texts, as_text)
    found = Spans.of_characters(texts, list(map(spans_of, rows)))
    ids, mask, _ = encode_spans(tokenizer, texts, found, as_text=as_text, **options)
    return [(ids[row].tolist(), Ragged(mask, ids.offsets)[row].tolist()) for row in range(len(rows))]


@cache
def untrimmed(tokenizer):
    return tokenizers.Tokenizer.from_str(json.dumps(json.loads(tokenizer._source) | {"post_processor": None}))


def expected(tokenizer, stretches):
    encoding, ranges = untrimmed(tokenizer).encode("".join(stretches)), spans_of(stretches)
    return encoding.ids, [any(start < b and stop > a for a, b in ranges) for start, stop in encoding.offsets]


def drawn(count, pieces=PIECES):
    chance = random.Random(0)
    return [
        ["".join(chance.choices(pieces, k=chance.choice([0, 1, 2, 3, 12]))) for _ in range(chance.randrange(7))]
        for _ in range(count)
    ]


def assert_as_offsets(tokenizer, rows, **options):
    for row, result in zip(rows, marked(tokenizer, rows, **options), strict=True):
        assert result == expected(tokenizer, row), row


@needs_offsets
@pytest.mark.parametrize("name", [*BPE, "bert-base-uncased", pytest.param("t5-small", marks=pytest.mark.slow)])
def test_masks_follow_the_offsets(name):
    assert_as_offsets(named(name), [*drawn(150, [*PIECES, "\x04", "\u0301"]), ["\x04a the", "7", "я"]])
    assert_as_offsets(named(name), drawn(30), engine="reference")


@pytest.mark.parametrize("name", BPE)
@given(rows=STRETCHES)
def test_the_engines_agree(name, rows):
    assert marked(named(name), rows) == marked(named(name), rows, engine="reference")


@needs_offsets
@pytest.mark.parametrize("name", BPE)
def test_offsets_found_without_the_library_give_the_same_masks(name, monkeypatch):
    monkeypatch.setattr(named(name)._model, "has_offsets", False)
    assert_as_offsets(named(name), drawn(80), engine="reference")


def test_a_text_that_cannot_be_aligned_is_refused(monkeypatch):
    monkeypatch.setattr(named("bert-base-uncased")._model, "has_offsets", False)
    with pytest.raises(RowError) as failure:
        marked(named("bert-base-uncased"), [["", "a"], ["", "The Word"]])
    assert failure.value.row == 1
    assert "tokenizers<1" in str(failure.value.error)


@pytest.mark.parametrize("name", [SMOL, "20B", "Qwen 3.5", "Gemma 3", "llama2", "metaspace", "Phi 3"])
def test_ordinary_text_needs_no_offsets(name, monkeypatch):
    rows = [["<|endoftext|>user\n中 😀?<eos></s>\n", "Déjà   vu, 12.<|endoftext|></s>", "\n"]]
    plain = marked(named(name), rows, engine="reference")
    monkeypatch.setattr(spans, "locate", None)
    assert marked(named(name), rows) == plain


def test_spaces_at_the_end_of_a_span_are_marked_in_spite_of_trim_offsets():
    assert marked(named("20B"), [["a", "  ", "b"]], engine="reference") == [([66, 50276, 67], [False, True, False])]


def test_a_token_that_straddles_the_start_is_marked():
    assert marked(named(SMOL), [["assistant\n", "\n\nHi", "\n"]]) == [
        ([520, 9531, 1116, 198, 26843, 198], [False, False, True, True, True, False])
    ]


@pytest.mark.parametrize("ranges", [[(1, 3)], [(2, 1)], [(0, 2), (1, 2)]])
def test_spans_that_overlap_or_leave_their_text_are_refused(ranges):
    with pytest.raises(ValueError, match="Spans must"):
        Spans.of_characters(Ragged.of_texts(["é中", "ab"]), [ranges, []])


def test_bytes():
    assert marked(named("byte"), [["é", "中", "a"], []]) == [([*"é中a".encode()], [0, 0, 1, 1, 1, 0]), ([], [])]


@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_tiktoken(engine):
    pytest.importorskip("tiktoken")
    pieces = [*(bytes([byte]) for byte in range(256)), b"ab"]
    ranks = {base64.b64encode(piece).decode(): rank for rank, piece in enumerate(pieces)}
    source = json.dumps({"pattern": _PATTERNS["v2"], "ranks": ranks, "specials": {"<s>": 257}})
    result = marked(Tokenizer("ranks", "tiktoken", source, {}), [["<s>a", "b<s>", "<s>"]], [[(5, 8)]], engine=engine)
    assert result == [([257, 256, *b"<s>", 257], [0, 1, 1, 1, 1, 0])]


def test_a_tokenizer_without_offsets_is_refused():
    with pytest.raises(UsageError, match=r"tokenizer\.json"):
        marked(load_tokenizer("ids:9"), [["1 ", "2"]])


@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_a_text_past_the_limit_of_uncut_text(engine, monkeypatch):
    rows = [["the a " * 200, "of the " * 200, "</s>"]]
    whole = marked(named("llama2"), rows, engine="reference")
    monkeypatch.setenv("DATABUNDLE_UNCUT_BYTES", "200")
    assert marked(named("llama2"), rows, engine=engine) == whole
    with pytest.raises(RowError) as failure:
        marked(named("llama2"), [*rows, ["a" * 200_000, "a"]], engine=engine)
    assert failure.value.row == 1


@pytest.mark.parametrize("name", ["Qwen 3.5", "Gemma 3", "llama2", "metaspace", "swallowing", "prefix"])
def test_a_special_string_as_text_is_encoded_as_if_it_were_no_token(name):
    tokenizer = named(name)
    literal = {"Gemma 3": "<eos>", "llama2": "<s>", "metaspace": "<s>"}.get(name, "<|endoftext|>")
    definition = json.loads(tokenizer._source)
    definition["added_tokens"] = [token for token in definition["added_tokens"] if token["content"] != literal]
    without = Tokenizer("without", "tokenizers", json.dumps(definition), {})
    rows = drawn(80, [*PIECES, *[literal, "</s>", "<unk>", "<｜end▁of▁text｜>"] * 3])
    places = [[(at, at + 2) for at in range(len(text)) if text.startswith(literal, at)] for text in map("".join, rows)]
    assert marked(tokenizer, rows, places) == marked(without, rows, engine="reference")


def test_only_the_given_special_strings_become_text():
    row = ["<|im_start|>say <|im_end|><|im_end|>", "<|im_end|>"]
    [(ids, mask)] = marked(named(SMOL), [row], [[(12, 26)]])
    words = named(SMOL).encode_batch(["say <|im_end|>"], special_strings="text").ids.tolist()
    assert (ids, mask) == ([1, *words, 2, 2], [False] * (len(words) + 2) + [True])
