"""Every engine, and every way of cutting and routing text, against tokenizers called directly."""

import json
import multiprocessing
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pyarrow as pa
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from databundle.arrays.ragged import Ragged
from databundle.base.errors import DataBundleError, InputError, RowError
from databundle.tokenizers import Tokenizer, encoding, fast_path, giga, load_tokenizer, routing
from databundle.tokenizers.conversion import _PATTERNS, added_token, definition_of
from databundle.tokenizers.cutting import cut, definition_cuts
from databundle.tokenizers.stand_ins import lacking_bytes

REAL = ["20B", "gpt2", "HuggingFaceTB/SmolLM2-135M", "bert-base-uncased", "t5-small"]
REAL.append(pytest.param("xlm-roberta-base", marks=pytest.mark.slow))  # Takes seconds to load.
MADE = ["llama2", "metaspace", "mistral", "prefix space", "awkward tokens"]
SAMPLE = [
    "The quick brown fox doesn't jump 12,345.67 times.\n\n    def f(x):\r\n\t\treturn x  # ok",
    "中国\ngood job一个人去哪里，今天天气很好。 日本語のテキスト、カタカナ。 한국어 문장입니다.",
    "Съешь же ещё этих булок. ΟΔΟΣ Σίσυφος, İstanbul'da straße ﬁn Ａｂｃ",
    "مَرْحَبًا بِالْعَالَم שָׁלוֹם हिन्दी क़लम ज़रा বাংলায় ภาษาไทยที่นี่ Tiếng Việt Vie\u0323\u0302t",
    "👩‍👩‍👧 🫨 x\u088f's e\u0301\u0898\u0323 \x00\x0b\x1c\u00a0\u2028\ufeff <|endoftext|> </s> [SEP] <mask>",
    "",
    "   ",
]
PIECES = [
    *("a", "the", "Word", "of", "7", "2024", "'s", "'", ".", ",", "!", "-", "<", ">", "é", "я", "中", "文", "，", "。"),
    *(" ", " ", " ", "  ", " " * 23, " " * 24, " " * 49, "\n", "\n", "\r\n", "\t", "\v", "\x85", "\u00a0", "\u3000"),
    *("\u0301", "\u0323", "\u0338", "\u0898", "\u088f", "\u095b", "\u1100", "\u1161", "가", "\u212a", "\u0600", "Σ"),
    *("\x00", "▁", "😀", "\U0001fae8", "\U000f0000", "<|endoftext|>", "<|padding|>", "<s>", "</s>", "[SEP]", "<mask>"),
    *("<K>", "the end", "zz"),
]
TEXTS = st.lists(st.lists(st.sampled_from(PIECES), max_size=25).map("".join), max_size=6)


def made(name):
    if name in ("llama2", "metaspace"):
        merges = [["▁", "▁"], ["t", "h"], ["th", "e"], ["▁", "the"], ["o", "f"], ["▁", "a"], ["▁▁", "▁▁"], ["a", "."]]
        tokens = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), *"▁theofa.中", *map("".join, merges)]
        model = {"type": "BPE", "vocab": {t: i for i, t in enumerate(tokens)}, "merges": merges, "byte_fallback": True}
        steps = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
        metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
        parts = {"llama2": {"normalizer": {"type": "Sequence", "normalizers": steps}}}
        model |= {"unk_token": "<unk>", "fuse_unk": True}
        return definition_of(model, tokens[:3], **parts.get(name, {"pre_tokenizer": metaspace}))
    definition = json.loads(load_tokenizer("gpt2")._source)
    if name == "mistral":
        split = {"type": "Split", "pattern": {"Regex": _PATTERNS["v2"]}, "behavior": "Isolated", "invert": False}
        steps = [split, {**definition["pre_tokenizer"], "use_regex": False}]
        definition["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    elif name == "prefix space":
        definition["pre_tokenizer"]["add_prefix_space"] = True
    else:
        definition["normalizer"] = {"type": "NFC"}
        flags = {"<mask>": {"lstrip": True}, "</s>": {"rstrip": True}, "<K>": {}, "the end": {}, "7,7": {}}
        for number, (content, extra) in enumerate(flags.items()):
            definition["added_tokens"].append(added_token(content, 50257 + number) | extra)
    return json.dumps(definition)


@cache
def tokenizer_named(name):
    return Tokenizer(name, "tokenizers", made(name), {}) if name in MADE else load_tokenizer(name)


@cache
def library(name):
    built = tokenizers.Tokenizer.from_str(tokenizer_named(name)._source)
    return built.compile() if hasattr(built, "compile") else built


def expected(name, texts, *, literal=False):
    built = library(name)
    if hasattr(tokenizers, "CompiledTokenizer"):
        return [e.ids for e in built.encode_batch(texts, add_special_tokens=False, encode_special_tokens=literal)]
    built.encode_special_tokens = literal
    return [e.ids for e in built.encode_batch_fast(texts, add_special_tokens=False)]


def rows(encoded):
    return [part.tolist() for part in np.split(encoded.ids, encoded.offsets[1:])[:-1]]


def encode(name, texts, **options):
    return tokenizer_named(name).encode_batch(pa.array(texts, pa.large_string()), **options)


def test_known_ids():
    ids = [13609, 23197, 187, 12311, 2628, 27896, 13484, 44781, 20833, 105, 42013]
    encoded = encode("20B", ["中国\ngood job一个人去哪里"])
    assert rows(encoded) == [ids] == [tokenizer_named("20B").encode("中国\ngood job一个人去哪里")]
    assert encoded.counts == {"documents encoded by gigatoken": 1, "documents cross-checked": 1}


@pytest.mark.parametrize("name", REAL)
def test_equals_tokenizers_on_many_languages(name):
    for engine in ("auto", "reference"):
        encoded = encode(name, SAMPLE * 10, engine=engine)
        assert rows(encoded) == expected(name, SAMPLE * 10)
        assert encoded.ids.dtype == (np.int32 if name == "xlm-roberta-base" else np.uint16)
        assert ("documents encoded by gigatoken" in encoded.counts) == (engine == "auto" and name in REAL[:3])
    assert tokenizer_named(name).encode(SAMPLE[0]) == library(name).encode(SAMPLE[0]).ids


@pytest.mark.parametrize("name", ["20B", "gpt2", *MADE])
@settings(max_examples=3 * settings().max_examples)
@given(texts=TEXTS, literal=st.booleans())
def test_fast_path_equals_tokenizers(name, texts, literal):
    encoded = encode(name, texts, special_strings="text" if literal else "match")
    assert rows(encoded) == expected(name, texts, literal=literal)


@pytest.mark.parametrize("name", ["20B", "gpt2", "llama2", "mistral", "awkward tokens"])
def test_has_a_fast_path(name):
    assert encode(name, ["the cat"]).counts["documents encoded by gigatoken"] == 1


def test_bytes_that_utf8_never_has_need_no_stand_ins():
    model = tokenizer_named("20B")._model
    assert model.token_to_id("ÿ") is None and lacking_bytes(model) == []


def test_space_runs_of_every_length_between_every_neighbour():
    edges = ["", "a", "!", "'s", "\n", "\n\n", "\t", "\v", "\v\v", "\n\v", "\u3000", "<|endoftext|>"]
    texts = [left + " " * count + right for count in range(75) for left in edges for right in edges]
    texts += [text + "x" for text in texts]
    assert rows(encode("20B", texts)) == expected("20B", texts)


@pytest.mark.parametrize("name", [*REAL, *MADE])
@settings(max_examples=2 * settings().max_examples)
@given(texts=TEXTS)
def test_every_cut_keeps_the_ids(name, texts):
    cuts, whole = tokenizer_named(name)._model.cuts, Ragged.of_texts([*texts, "the cat, of a. 7\nthe 中，文 a"])
    pieces, _, firsts = cut(whole, cuts, cuts.every(whole, 1))
    assert len(pieces) > len(whole)
    ids = Ragged.of_lists(expected(name, pieces.texts()), np.int64)
    assert not Ragged(ids.values, ids.offsets[firsts]).differing(Ragged.of_lists(expected(name, whole.texts()), int))


@pytest.mark.parametrize(
    "change",
    [
        {"pre_tokenizer": None},
        {"pre_tokenizer": {"type": "ByteLevel", "use_regex": False}},
        {"pre_tokenizer": {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": r"\p{L}+ \p{L}+|\s+"}}},
        {"pre_tokenizer": {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": r"\p{N}"}}},
        {"normalizer": {"type": "Replace", "pattern": {"String": "a b"}, "content": "c"}},
        {"normalizer": {"type": "Prepend", "prepend": "x"}},
        {"pre_tokenizer": {"type": "WhitespaceSplit"}, "added_tokens": [{"content": "end", "rstrip": True}]},
    ],
)
def test_no_cut_without_proof(change):
    definition = {"model": {}, "pre_tokenizer": {"type": "ByteLevel"}}
    assert definition_cuts(definition) is not None
    assert definition_cuts(definition | change) is None


@pytest.mark.parametrize("name", ["20B", "bert-base-uncased", "llama2"])
def test_huge_document_is_encoded_in_small_jobs(name, monkeypatch):
    model, sizes = tokenizer_named(name)._model, []
    encode(name, ["builds the fast path"])
    plain = model.encode
    monkeypatch.setattr(model, "encode", lambda texts, **kw: sizes.append(len(texts.values)) or plain(texts, **kw))
    monkeypatch.setattr(model, "job_bytes", 2048)
    monkeypatch.setattr(encoding, "_FAST_JOB_BYTES", 8192)
    monkeypatch.setenv("DATABUNDLE_BATCH_BYTES", "8192")
    fast, fast_sizes = giga.Gigatoken.encode, []
    monkeypatch.setattr(
        giga.Gigatoken, "encode", lambda g, texts: fast_sizes.append(len(texts.values)) or fast(g, texts)
    )
    texts = ["", "before", " ".join(SAMPLE) * 100, "", "after"]
    for engine in ("auto", "reference"):
        assert rows(encode(name, texts, engine=engine)) == expected(name, texts)
    assert max(sizes) < 4096
    assert name == "bert-base-uncased" or max(fast_sizes) < 16384


def test_one_routed_code_point_costs_only_its_passage(monkeypatch):
    model, sizes = tokenizer_named("20B")._model, []
    encode("20B", ["builds the fast path"])
    plain = model.encode
    monkeypatch.setattr(model, "encode", lambda texts, **kw: sizes.append(len(texts.values)) or plain(texts, **kw))
    text = "some words " * 5000 + "e\u0301\U000f0000\u0323" + " more words" * 5000
    encoded = encode("20B", [text])
    assert rows(encoded) == expected("20B", [text])
    assert encoded.counts["documents with passages encoded by tokenizers"] == 1
    assert sum(sizes) < 1000


def test_every_code_point():
    """Each that gigatoken is trusted with, in several contexts; of those routed, every one in 97."""
    routed = fast_path.fast_path(tokenizer_named("20B")._model)._rule.routed
    points = [p for p in range(0x110000) if not 0xD800 <= p < 0xE000 and (not routed[p] or p % 97 == 0 or p < 0x3000)]
    texts = []
    for character in map(chr, points):
        common = unicodedata.category(character) in ("Lo", "Co", "Cn")
        texts.append(("x{0}'s" if common else "x{0}'s 1{0}  {0}a e\u0301{0}\u0323").format(character))
    texts = ["\n".join(texts[start : start + 50]) for start in range(0, len(texts), 50)]
    assert rows(encode("20B", texts)) == expected("20B", texts)


def test_rule_is_derived_from_the_libraries_and_cached(monkeypatch, tmp_path):
    monkeypatch.setenv("DATABUNDLE_CACHE", str(tmp_path))
    monkeypatch.setattr(routing, "_PROBED", (range(0x500), range(0x4E00, 0x4F00)))
    real = giga.Gigatoken.encode

    def takes_letters_for_digits(self, texts):
        return real(self, Ragged.of_texts([text.replace("ж", "٣").replace("乐", "３") for text in texts.texts()]))

    splitter = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    with monkeypatch.context() as patch:
        patch.setattr(giga.Gigatoken, "encode", takes_letters_for_digits)
        rule = routing.routing_rule(splitter, False)
    assert [rule.routed[ord(character)] for character in "ж乐з乑a"] == [True, True, False, False, False]
    assert routing.routing_rule(splitter, False).routed[ord("ж")]
    monkeypatch.setattr(routing, "version", lambda library: "99")
    assert not routing.routing_rule(splitter, False).routed[ord("ж")]
    for file in tmp_path.iterdir():
        file.write_bytes(b"damaged")
    assert not routing.routing_rule(splitter, False).routed[ord("ж")]


@pytest.mark.parametrize("text", ["short", "many words " * 2000, "-" * 20000], ids=["whole", "window", "no cut"])
def test_cross_check_blames_the_document(text, monkeypatch):
    encode("gpt2", ["builds the fast path"])
    real = giga.Gigatoken.encode
    monkeypatch.setattr(
        giga.Gigatoken, "encode", lambda self, t: Ragged(real(self, t).values + 1, real(self, t).offsets)
    )
    with pytest.raises(RowError) as failure:
        encode("gpt2", ["", "", text])
    assert failure.value.row == 2
    assert isinstance(failure.value.error, DataBundleError)
    assert 'engine="reference"' in str(failure.value.error)


@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_special_strings(engine):
    texts = ["plain", "a<|endoftext|>b<|padding|>"]
    matched, literal = (encode("20B", texts, engine=engine, special_strings=mode) for mode in ("match", "text"))
    assert rows(matched)[1] == [66, 0, 67, 1]
    assert min(literal.ids) > 1
    assert tokenizer_named("20B").decode(rows(literal)[1]) == texts[1]
    assert matched.counts["special-token strings in the text"] == 2
    with pytest.raises(RowError) as failure:
        encode("20B", texts, engine=engine, special_strings="error")
    assert failure.value.row == 1
    assert "<|endoftext|>" in str(failure.value.error)


def test_invalid_utf8_never_reaches_an_engine(monkeypatch):
    monkeypatch.setattr("databundle.tokenizers.tokenizer.encode_texts", lambda *_, **__: pytest.fail("It did."))
    texts = pa.array([b"fine", b"fine", b"bad \xff"], pa.large_binary()).view(pa.large_string())
    with pytest.raises(RowError) as failure:
        tokenizer_named("20B").encode_batch(texts[1:])
    assert failure.value.row == 1
    assert isinstance(failure.value.error, InputError)


def test_slices_nulls_and_nothing():
    texts = pa.array(["skipped  ", "a  b", None, "c"])[1:]
    assert rows(tokenizer_named("20B").encode_batch(texts)) == expected("20B", ["a  b", "", "c"])
    assert rows(encode("20B", [])) == []
    assert rows(encode("20B", [""] * 100)) == [[]] * 100


def test_word_cache_is_recycled(monkeypatch):
    engine = giga.Gigatoken(tokenizer_named("gpt2")._model, normalized=False)
    monkeypatch.setattr(giga, "_CACHE_BYTES", -1)
    first, texts = engine._idle[0], Ragged.of_texts(["some words " * 10000])
    for _ in range(2):
        assert engine.encode(texts).values.tolist() == expected("gpt2", texts.texts())[0]
        assert first not in engine._idle


def test_what_every_encoder_needs_does_not_count_as_its_cache(monkeypatch):
    engine, texts = giga.Gigatoken(tokenizer_named("gpt2")._model, normalized=False), Ragged.of_texts(["ab " * 30000])
    # However large a vocabulary is, each generation has the same room to grow.
    readings = iter(np.array([9, 9.3, 9.6, 7, 7.3, 7.6]) * giga._CACHE_BYTES)
    monkeypatch.setattr(giga, "used_bytes", lambda: next(readings))
    assert [(engine.encode(texts), len(engine._idle))[1] for _ in range(6)] == [1, 1, 0, 1, 1, 0]


def test_a_cache_that_grows_slowly_is_measured_less_often(monkeypatch):
    engine, texts = giga.Gigatoken(tokenizer_named("gpt2")._model, normalized=False), Ragged.of_texts(["ab " * 30000])
    readings = iter(np.array([9, 9.01, 9.04, 10]) * giga._CACHE_BYTES)
    monkeypatch.setattr(giga, "used_bytes", lambda: next(readings))
    assert [(engine.encode(texts), len(engine._idle))[1] for _ in range(9)] == [1] * 8 + [0]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("name", ["20B", "bert-base-uncased"])
def test_threads_and_forked_children(name):
    texts = SAMPLE * 40
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(lambda _: rows(encode(name, texts)), range(4)))
    assert results == [expected(name, texts)] * 4
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(rows(encode(name, texts))), daemon=True)
    child.start()
    assert ours.poll(60)
    assert ours.recv() == results[0]
    child.join()
