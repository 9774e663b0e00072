"""SmolLM2 as it ships, and the structures of Gemma, OLMo 2, DeepSeek V3 and Qwen 3.5 with small vocabularies."""

import json
import sys
import unicodedata
from functools import cache
from itertools import product

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from databundle.arrays.ragged import Ragged
from databundle.tokenizers import Tokenizer, load_tokenizer
from databundle.tokenizers.conversion import added_token, definition_of
from databundle.tokenizers.cutting import cut, definition_cuts
from databundle.tokenizers.huggingface import BYTE_LETTERS

NAMES = ["SmolLM2", "Gemma 2", "Gemma 3", "OLMo 2", "DeepSeek", "Qwen 3.5"]
PIECES = [
    *("a", "the", "Word", "7", "2024", "²", "٣", "３", "𝟘", "〇", "'s", "'S", ".", ",", "$", ">", "</", "> </", "é"),
    *(" ", " ", " ", "  ", "\n", "\n\n", "\r\n", "\t", "\x85", "\u00a0", "\u3000", "\u200b", "▁", "▁▁", "😀"),
    *("中", "龦", "ア", "・", "한", "，", "。", "\u0301", "\u093e", "\u088f", "\x00", "\x04", "\x1d", "\U00040000"),
    *("<|endoftext|>", "<|id_1|>", "<｜end▁of▁text｜>", "<b>", "<eos>"),
]
TEXTS = st.lists(st.lists(st.sampled_from(PIECES), max_size=25).map("".join), max_size=6)

OLMO = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DEEPSEEK = (
    "\\p{N}{1,3}",
    "[一-龥\u3040-ゟ゠-ヿ]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
DIGITS = {"type": "Digits", "individual_digits": True}


def split(pattern, behavior="Isolated", invert=False):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}


def sequence(*steps):
    return {"type": "Sequence", "pretokenizers": list(steps)}


PARTS = {
    "OLMo 2": {"pre_tokenizer": sequence(split(OLMO, "Removed", True), BYTES)},
    "Qwen 3.5": {"pre_tokenizer": sequence(split(QWEN), BYTES), "normalizer": {"type": "NFC"}},
    "DeepSeek": {
        "pre_tokenizer": sequence(*map(split, DEEPSEEK), BYTES),
        "normalizer": {"type": "Sequence", "normalizers": []},
    },
    "digits that merge": {"pre_tokenizer": sequence(DIGITS, BYTES | {"use_regex": True})},
}


def bpe(alphabet, merges, specials, others, model_settings, parts):
    tokens = dict.fromkeys([*alphabet, *map("".join, merges), *specials, *others])
    vocab = {token: number for number, token in enumerate(tokens)}
    model = {"type": "BPE", "vocab": vocab, "merges": merges, **model_settings}
    definition = json.loads(definition_of(model, specials, **parts))
    definition["added_tokens"] += [added_token(token, vocab[token], special=False) for token in others]
    return json.dumps(definition)


def byte_level(parts, lacking=b""):
    """The edges of any two pieces merge, so the ids show a split that has moved."""
    lasts, firsts = ({piece.encode()[end] for piece in PIECES} - set(lacking) for end in (-1, 0))
    merges = [[BYTE_LETTERS[left], BYTE_LETTERS[right]] for left, right in product(sorted(lasts), sorted(firsts))]
    alphabet = [letter for byte, letter in BYTE_LETTERS.items() if byte not in lacking]
    return bpe(alphabet, merges, ["<|endoftext|>", "<｜end▁of▁text｜>"], ["<|id_1|>"], {}, parts)


def gemma(version):
    pairs = "▁ ▁|< /|▁ </|> ▁</|t h|th e|▁ the|▁ a|a .|7 ,|\n \n|中 ，"
    # Gemma 2 has a token for the tab in place of that for its byte.
    fallback = [f"<0x{byte:02X}>" for byte in range(256) if version == 3 or byte != 9]
    parts = {"normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}}
    if version == 3:
        parts["pre_tokenizer"] = split("", "MergedWithPrevious") | {"pattern": {"String": " "}}
    unknown = {"byte_fallback": True, "unk_token": "<unk>", "fuse_unk": True}
    merges = [pair.split(" ") for pair in pairs.split("|")]
    return bpe(
        [*fallback, *"▁</>thea.7,\n\t中，"], merges, ["<unk>", "<eos>"], ["\n", "\n\n", "▁▁", "<b>"], unknown, parts
    )


@cache
def named(name):
    if name == "SmolLM2":
        return load_tokenizer("HuggingFaceTB/SmolLM2-135M")
    source = gemma(int(name[-1])) if name.startswith("Gemma") else byte_level(PARTS[name])
    return Tokenizer(name, "tokenizers", source, {})


def checked(tokenizer, texts, special_strings="match"):
    """The counts of a batch, whose ids must be those of tokenizers for the whole texts."""
    encoded = tokenizer.encode_batch(pa.array(texts, pa.large_string()), special_strings=special_strings)
    expected = tokenizer._model.encode(Ragged.of_texts(texts), special_strings == "match")
    assert [texts[row] for row in Ragged(encoded.ids, encoded.offsets).differing(expected)] == []
    return encoded.counts


@pytest.mark.parametrize("name", [*NAMES, "digits that merge"])
@given(texts=TEXTS, special_strings=st.sampled_from(["match", "text"]))
def test_fast_path_equals_tokenizers(name, texts, special_strings):
    checked(named(name), texts, special_strings)


@pytest.mark.parametrize("name", [*NAMES, "digits that merge"])
def test_every_pair_of_pieces(name):
    checked(named(name), [f"{a}{b}{a}" for a, b in product(PIECES, repeat=2)])


@pytest.mark.parametrize("name", NAMES)
def test_ordinary_text_stays_on_the_fast_path(name):
    counts = checked(named(name), ["the 12,345 <b>cats\n\n\t  7 m² 中，<eos>"] * 100)
    assert counts["documents encoded by gigatoken"] == 100
    assert not counts["documents with passages encoded by tokenizers"]


@pytest.mark.parametrize("name", NAMES)
def test_every_cut_keeps_the_ids(name):
    model = named(name)._model
    assert model.cuts.boundaries == (" " if name.startswith("Gemma") else " \n,.，。")
    around = product(["a", "$a", "'s", "2024", "٣", "中", "龦", "ア", "한", ">"], model.cuts.boundaries, PIECES)
    random = np.random.default_rng(0).choice(len(PIECES), (500, 20))
    whole = Ragged.of_texts([*map("".join, around), *("".join(PIECES[i] for i in row) for row in random)])
    pieces, _, firsts = cut(whole, model.cuts, model.cuts.every(whole, 1))
    assert len(pieces) > len(whole) + 400
    ids = model.encode(pieces, True)
    assert not Ragged(ids.values, ids.offsets[firsts]).differing(model.encode(whole, True))


@pytest.mark.parametrize("name", NAMES)
def test_a_document_past_the_limit_of_uncut_text(name, monkeypatch):
    monkeypatch.setenv("DATABUNDLE_UNCUT_BYTES", "1000")
    checked(named(name), ["the Word " * 20000])


@pytest.mark.parametrize(
    "steps",
    [
        [split(OLMO, "Removed")],
        [split(OLMO, "Isolated", True)],
        [split(OLMO.replace(r"\p{N}{1,3}|", ""), "Removed", True)],
        [split(QWEN.replace(r"[\p{L}\p{M}]+", r"\p{L}+"))],
        [split(DEEPSEEK[0]), split("[一-龥，]+"), split(DEEPSEEK[2])],
        [*map(split, DEEPSEEK[:2])],
        [split("", "MergedWithPrevious") | {"pattern": {"String": " "}}],
    ],
)
def test_no_cut_for_a_near_miss(steps):
    assert definition_cuts({"model": {}, "pre_tokenizer": sequence(*steps, BYTES)}) is None


def test_every_numeric_character_is_set_apart_as_tokenizers_does():
    characters = map(chr, range(sys.maxunicode + 1))
    numeric = [c for c in characters if c.isnumeric() or unicodedata.category(c)[0] == "N"]
    counts = checked(named("digits that merge"), [f"a{c}{c}  {c}7{c}." for c in numeric])
    assert counts["documents encoded by gigatoken"] > 0.9 * len(numeric)


def test_only_the_passage_with_a_lacking_byte_goes_to_tokenizers():
    rare = [*map(chr, range(0x20)), "\U00040000", "\U00080000"]
    counts = checked(named("SmolLM2"), [f"some words a{character}b and more words" for character in rare])
    assert counts["documents encoded by gigatoken"] == len(rare)
    assert counts["documents with passages encoded by tokenizers"] == 6 + 2


@pytest.mark.parametrize(
    ("lacking", "engine"), [(b"\x04\xf1\xff", "gigatoken"), (b"\xc0\xf5", "gigatoken"), (b"\xe4", "tokenizers")]
)
def test_a_vocabulary_that_lacks_bytes(lacking, engine):
    tokenizer = Tokenizer("lacking", "tokenizers", byte_level(PARTS["OLMo 2"], lacking), {})
    assert checked(tokenizer, ["the a\x04 中 a\U00040000 the"])[f"documents encoded by {engine}"] == 1
