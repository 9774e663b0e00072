"""Tokenize, AppendEOD, Truncate and Pad."""

import json
import pickle
from collections import Counter
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from databundle import DataBundle, DataSet, Vocabulary, load_tokenizer, pipes
from databundle.arrays.tokens import Fate, Tokens
from databundle.base.errors import InputError, UsageError
from databundle.pipes import AppendEOD, Pad, Tokenize, Truncate
from databundle.recipe import reading
from databundle.recipe.recipe import recipe_of
from databundle.tokenizers.conversion import definition_of

BERT = "bert-base-uncased"
CLS, SEP, A, B = 101, 102, 1037, 1038
EOD, PAD = 256, 257
WRITE, DROP, HOLLOW = Fate


def run(pipe, cells, field="text", vocabs=None):
    return pipe.process(DataBundle(vocabs=vocabs, datasets={"train": DataSet({field: cells})}))


def batches(bundle):
    return list(reading.batches(recipe_of(bundle.datasets["train"])))


def ids(bundle):
    return [cell for batch in batches(bundle) for cell in batch["input_ids"].to_pylist()]


def tokens(bundle):
    (batch,) = batches(bundle)
    return Tokens.read(batch, "input_ids")


def counts(bundle):
    total = sum((batch.counts for batch in batches(bundle)), Counter())
    return {what: amount for (field, what), amount in total.items() if field == "input_ids"}


def marks(bundle):
    return recipe_of(bundle.datasets["train"]).schema["input_ids"]


def test_tokenize_records_what_it_did():
    bundle = run(Tokenize("20B") | AppendEOD(), ["中国", "", None, "a<|endoftext|>"])
    assert ids(bundle) == [[13609, 23197, 0], [0], [0], [66, 0, 0]]
    assert tokens(bundle).ids.dtype == np.uint16
    assert tokens(bundle).fates.tolist() == [WRITE, DROP, DROP, WRITE]
    assert tokens(bundle).text_bytes.tolist() == [6, 0, 0, 14]
    assert (marks(bundle).key, marks(bundle).eod, marks(bundle).eod_appended) == ("text", 0, True)
    assert counts(bundle)["special-token strings in the text"] == 1
    assert (len(bundle.vocabs["input_ids"]), bundle.vocabs["input_ids"].padding_idx) == (50277, 1)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        (BERT, {}, [CLS, A, SEP]),
        (BERT, {"add_bos": True}, [CLS, A, SEP]),
        (BERT, {"special_tokens": False}, [A, SEP]),
        (BERT, {"special_tokens": False, "add_bos": True}, [CLS, A, SEP]),
        ("gpt2", {"add_bos": True}, [50256, 64, 50256]),
    ],
)
def test_each_special_token_is_added_once(name, options, expected):
    assert ids(run(Tokenize(name, **options) | AppendEOD() | AppendEOD(), ["a"])) == [expected]


def test_other_eods():
    bundle = run(Tokenize(BERT) | AppendEOD("[MASK]") | AppendEOD(), ["a"])
    assert (ids(bundle), bundle.vocabs["input_ids"].eod_id) == ([[CLS, A, SEP, 103]], 103)
    assert ids(run(Tokenize(BERT) | AppendEOD(always=True) | AppendEOD(always=True), ["a"])) == [[CLS, A, SEP, SEP]]


def test_documents_of_several_sequences():
    bundle = run(Tokenize("byte") | AppendEOD() | Truncate(3) | Pad(), [["abcd", "", "efgh"], [], ["i", None]])
    assert ids(bundle) == [[[97, 98, 99], [101, 102, EOD]], [], [[105, EOD, PAD]]]
    assert tokens(bundle).fates.tolist() == [WRITE, DROP, WRITE]
    expected = {"tokens removed by truncation": 3, "documents truncated": 1, "padding tokens": 1}
    assert counts(bundle).items() >= expected.items()
    assert ids(run(Tokenize("byte", join_with="\n\n"), [["a", "b"], []])) == [[97, 10, 10, 98], []]


@pytest.mark.parametrize(
    ("rule", "template", "flat", "nested"),
    [
        ("drop", True, [DROP, DROP, DROP, WRITE], [DROP, DROP, WRITE]),
        ("megatron", False, [HOLLOW, HOLLOW, DROP, WRITE], [HOLLOW, HOLLOW, WRITE]),
        ("megatron", True, [WRITE, WRITE, DROP, WRITE], [HOLLOW, WRITE, WRITE]),
        ("neox", False, [DROP, HOLLOW, DROP, WRITE], [DROP, DROP, WRITE]),
        ("neox", True, [DROP, WRITE, DROP, WRITE], [DROP, DROP, WRITE]),
    ],
)
def test_rules_for_empty_documents(rule, template, flat, nested):
    pipe = Tokenize(BERT, empty_documents=rule, special_tokens=template) | AppendEOD()
    result = tokens(run(pipe, ["", " ", None, "a"]))
    assert result.fates.tolist() == flat
    assert not np.diff(result.offsets)[result.fates == HOLLOW].any()
    assert tokens(run(pipe, [[], [""], ["", "a"]])).fates.tolist() == nested


@given(
    documents=st.lists(st.lists(st.lists(st.sampled_from("abc"), min_size=1, max_size=9), max_size=3), min_size=1),
    limit=st.integers(4, 9),
    keep=st.sampled_from(["head", "tail", "both"]),
    side=st.sampled_from(["left", "right"]),
)
def test_chains_equal_plain_lists(documents, limit, keep, side):
    def plain(words, last):
        body, end = [A + "abc".index(word) for word in words], [SEP, 103] if last else [SEP]
        if len(body) > (room := limit - 1 - len(end)):
            front = {"head": room, "tail": 0, "both": (room + 1) // 2}[keep]
            body = body[:front] + body[len(body) - (room - front) :]
        padding = [0] * (limit - 1 - len(body) - len(end))
        return [*padding, CLS, *body, *end] if side == "left" else [CLS, *body, *end, *padding]

    documents = [[["a"]], *documents]
    expected = [[plain(words, n == len(document)) for n, words in enumerate(document, 1)] for document in documents]
    texts, counted = [list(map(" ".join, document)) for document in documents], []
    for first, second in permutations([AppendEOD("[MASK]"), Truncate(limit, keep)]):
        bundle = run(Tokenize(BERT) | first | second | Pad(side=side), texts)
        assert ids(bundle) == expected
        counted.append(counts(bundle))
    assert counted[0] == counted[1]


def test_limit_holds_when_eod_comes_after_the_cut_has_run():
    bundle = run(Tokenize("byte") | Truncate(2), ["abc"])
    assert list(bundle.datasets["train"]["input_ids"]) == [[97, 98]]
    assert ids(AppendEOD().process(bundle)) == [[97, EOD]]


def test_padding_token(caplog):
    assert ids(run(Tokenize("byte") | Pad(multiple_of=2), ["a", "ab"])) == [[97, PAD], [97, 98]]
    bundle = run(Tokenize("20B") | Pad(2, pad_token="!"), ["a"])
    assert (ids(bundle), bundle.vocabs["input_ids"].padding_idx, marks(bundle).pad) == ([[66, 2]], 2, 2)
    assert not caplog.text
    assert ids(run(Tokenize("gpt2") | Pad(2), ["a"])) == [[64, 50256]]
    assert "will not mask" in caplog.text


def test_ids_that_no_tokenizer_made():
    pipe = AppendEOD(70000) | Truncate(3) | Pad(pad_token=0)
    cells = [np.array([1, 2, 3], np.uint8), np.array([4], np.uint8)]
    assert ids(run(pipe, cells, "input_ids")) == [[1, 2, 70000], [4, 70000, 0]]
    vocabs = {"input_ids": Vocabulary().update(["<eod>", "word"])}
    assert ids(run(AppendEOD("<eod>") | Pad(3), [[3]], "input_ids", vocabs)) == [[3, 2, 0]]
    for pipe in (AppendEOD(), AppendEOD("<end>"), AppendEOD(4)):
        with pytest.raises(UsageError):
            run(pipe, [[3]], "input_ids", vocabs)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: AppendEOD(), "No split has the field 'input_ids'"),
        (lambda: Tokenize("byte", field_name="txet"), "txet"),
        (lambda: Tokenize("byte", add_bos=True), "no BOS"),
        (lambda: Tokenize("byte", engine="fast"), "auto, reference"),
        (lambda: Tokenize("byte") | Pad(4) | AppendEOD(), "Put AppendEOD before"),
        (lambda: Tokenize("byte") | Pad(4) | Truncate(2), "Put Truncate before"),
        (lambda: Tokenize("byte") | Pad(4) | Pad(8), "already padded"),
        (lambda: Tokenize("byte") | Pad(), "needs a length"),
        (lambda: Tokenize("byte") | AppendEOD() | AppendEOD(0), "already end"),
        (lambda: Tokenize("byte") | AppendEOD(258), "no token 258"),
        (lambda: Tokenize(BERT) | Truncate(2), "no room"),
        (lambda: Truncate(0), "from 1"),
        (lambda: Pad(4, multiple_of=2), "not to both"),
    ],
)
def test_senseless_chains_are_refused(make, message):
    with pytest.raises(UsageError, match=message):
        run(make(), ["a"])


def test_tokenizer_without_eod_is_refused_before_reading(tmp_path):
    (tmp_path / "t.json").write_text(definition_of({"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}))
    with pytest.raises(UsageError, match="eod_token"):
        run(Tokenize(tmp_path / "t.json") | AppendEOD(), ["a"])


@pytest.mark.parametrize(
    ("make", "cells", "message"),
    [
        (lambda: Tokenize("byte"), [1, 2], "must hold text"),
        (lambda: Tokenize("byte") | Pad(2), ["a", "abc"], "row 2.*3 tokens"),
        (lambda: Tokenize("20B", special_strings="error"), [["a", "b"], [], ["<|padding|>"]], "row 3.*padding"),
    ],
)
def test_bad_rows_are_named(make, cells, message):
    with pytest.raises(InputError, match=message):
        ids(run(make(), cells))


def test_description_rebuilds_the_pipes():
    texts = ["some words to cut short", "a"]
    bundle = run(Tokenize("gpt2", add_bos=True) | Truncate(5, "tail") | AppendEOD() | Pad(pad_token=0), texts)
    recipe = recipe_of(bundle.datasets["train"])
    history = json.loads(json.dumps(recipe.history()))
    assert history[0]["fingerprint"] == load_tokenizer("gpt2").fingerprint
    assert "tokenizers" in history[0]
    first, *others = (getattr(pipes, step["pipe"])(**step["arguments"]) for step in history)
    for pipe in others:
        first |= pipe
    assert ids(run(first, texts)) == ids(bundle)
    plain = pickle.loads(pickle.dumps(recipe.steps[0].plain()))
    assert plain(batches(bundle)[0]).counts["input_ids", "documents encoded by tokenizers"] == 2
