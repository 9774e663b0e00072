"""Pairs, lists of words and their tags, against the installed tokenizers."""

import json
from functools import cache
from itertools import permutations
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import tokenizers
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from hypothesis import example, given
from hypothesis import strategies as st

from databundle import DataBundle, DataSet, load_tokenizer, write
from databundle.base.errors import InputError, UsageError
from databundle.loaders import load
from databundle.pipes import (
    AlignLabels,
    AppendEOD,
    IndexWords,
    MinLength,
    Pack,
    Pad,
    Shuffle,
    Tokenize,
    TokenizeChat,
    Truncate,
)
from databundle.recipe import reading
from databundle.recipe.recipe import recipe_of

BERT, ROBERTA, XLM_R = "google-bert/bert-base-uncased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"
IS_1 = hasattr(tokenizers, "CompiledTokenizer")
CLS, SEP, A, B, EOD, PAD = 101, 102, 1037, 1038, 256, 257
NOTHING = "\u200b"  # BERT gives it no token.

ODD = ["", " ", NOTHING, "\xad", "a", "b c", "Unaffable", "día", "中国", "🙂", "n't", "<mask>", "[SEP]", "</s>", "\n"]
words = st.lists(st.sampled_from(ODD) | st.text(max_size=4), max_size=9)
texts = words.map(" ".join)


def file_of(name):
    return try_to_load_from_cache(name, "tokenizer.json") or hf_hub_download(name, "tokenizer.json")


@cache
def both(name):
    theirs = tokenizers.Tokenizer.from_file(file_of(name))
    return load_tokenizer(name), theirs.compile() if IS_1 else theirs


def their_encodings(name, inputs, max_length, keep, **options):
    theirs, direction = both(name)[1], {"head": "right", "tail": "left"}[keep]
    if IS_1:
        return theirs.encode_batch(inputs, truncation=tokenizers.Truncation(max_length, direction=direction), **options)
    theirs.enable_truncation(max_length, direction=direction)
    return theirs.encode_batch(inputs, **options)


def their_words(name, row, max_length, keep):
    """The ids and the word ids. 1.0 takes no lists of words, so there each is encoded alone, as 0.23 does it."""
    if not IS_1:
        (encoding,) = their_encodings(name, [row], max_length, keep, is_pretokenized=True)
        return encoding.ids, encoding.word_ids
    encodings = both(name)[1].encode_batch(row, add_special_tokens=False)
    tokens = [(token, number) for number, encoding in enumerate(encodings) for token in encoding.ids]
    tokens = tokens[: max_length - 2] if keep == "head" else tokens[2 - max_length :]
    first, last = both(name)[1].encode("").ids
    return [first, *(token for token, _ in tokens), last], [None, *(number for _, number in tokens), None]


def bundle_of(**columns):
    return DataBundle(datasets={"train": DataSet(columns)})


def run(pipe, **columns):
    return pipe.process(bundle_of(**columns))["train"]


def counts(dataset):
    return {what: n for batch in reading.batches(recipe_of(dataset)) for (_, what), n in batch.counts.items()}


def of_pairs(tokenizer, **options):
    return Tokenize(tokenizer, field_name="a", pair_field_name="b", **options)


def of_words(tokenizer, **options):
    return Tokenize(tokenizer, field_name="words", is_split_into_words=True, **options)


@pytest.mark.parametrize("name", [BERT, ROBERTA, XLM_R])
@given(
    pairs=st.lists(st.tuples(texts, texts), min_size=1, max_size=8),
    max_length=st.integers(6, 30),
    keep=st.sampled_from(["head", "tail"]),
    special=st.booleans(),
)
@example([(" a" * a, " b" * b) for a in range(9) for b in range(9)], 8, "head", True)
@example([(" a" * a, " b" * b) for a in range(9) for b in range(9)], 9, "tail", True)
def test_pairs_equal_tokenizers(name, pairs, max_length, keep, special):
    recipe = of_pairs(both(name)[0], attention_mask=True, special_tokens=special) | Truncate(max_length, keep)
    data = run(recipe, a=[a for a, _ in pairs], b=[b for _, b in pairs])
    expected = their_encodings(name, pairs, max_length, keep, add_special_tokens=special)
    assert data["input_ids"] == [each.ids for each in expected]
    assert data["token_type_ids"] == [each.type_ids for each in expected]
    assert data["attention_mask"] == [each.attention_mask for each in expected]


@pytest.mark.parametrize("name", [BERT, ROBERTA, XLM_R])
@given(
    rows=st.lists(words, min_size=1, max_size=5), max_length=st.integers(3, 30), keep=st.sampled_from(["head", "tail"])
)
@example([["a", NOTHING, "", "Unaffable", "b"], [], ["a"]], 30, "head")
def test_words_equal_tokenizers_and_keep_their_tags(name, rows, max_length, keep):
    tags = [[100 * number + place for place in range(len(row))] for number, row in enumerate(rows)]
    data = run(of_words(both(name)[0]) | AlignLabels("tags") | Truncate(max_length, keep), words=rows, tags=tags)
    for row, own, made in zip(rows, tags, data, strict=True):
        ids, word_ids = their_words(name, row, max_length, keep)
        assert (made["input_ids"], made["word_ids"]) == (ids, word_ids)
        whole = their_words(name, row, 10_000, keep)[1][1:-1]
        labels = [own[word] if whole.index(word) == place else -100 for place, word in enumerate(whole)]
        kept = labels[: max_length - 2] if keep == "head" else labels[2 - max_length :]
        assert made["labels"] == [-100, *kept, -100]


@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_a_word_that_cannot_be_encoded_is_blamed_on_its_row(engine, tmp_path):
    model = {"type": "WordLevel", "vocab": {"a": 0, "b": 1}, "unk_token": "?"}
    (tmp_path / "t.json").write_text(json.dumps({"version": "1.0", "added_tokens": [], "model": model}))
    recipe = of_words(tmp_path / "t.json", engine=engine)
    assert run(recipe, words=[["b", "a", "b"], ["a"]])["input_ids"] == [[1, 0, 1], [0]]
    with pytest.raises(InputError, match="row 4: The tokenizer cannot encode"):
        run(recipe, words=[["a", "a"], ["a", "a"], ["b"], ["c"]])[0]


def test_a_pair_of_word_lists():
    row = run(of_pairs(BERT, is_split_into_words=True) | Truncate(7), a=[["a", "", "a a a"]], b=[["b", "b"]])[0]
    assert row["input_ids"] == [CLS, A, A, SEP, B, B, SEP]
    assert row["word_ids"] == [None, 0, 2, None, 0, 1, None]


def test_a_pair_can_be_cut_again_after_saving_and_shuffling(tmp_path):
    bundle = (of_pairs("byte") | Truncate(9, "both")).process(bundle_of(a=["abcdefgh", "a"], b=["stuvwxyz", "tuvwxyz"]))
    assert bundle["train"]["input_ids"] == [[*b"abghstuyz"], [*b"atuvwxyz"]]
    bundle.save(tmp_path / "saved")
    data = (Shuffle(1) | Truncate(6) | AppendEOD()).process(DataBundle.load(tmp_path / "saved"))["train"]
    assert sorted(zip(data["input_ids"], data["token_type_ids"], strict=True)) == [
        ([*b"abstu", EOD], [0, 0, 1, 1, 1, 1]),
        ([*b"atuvw", EOD], [0, 1, 1, 1, 1, 1]),
    ]


@pytest.mark.parametrize("keep", ["head", "tail", "both"])
@pytest.mark.parametrize("max_length", [6, 7])
def test_pairs_are_cut_alike_before_and_after_the_eod(keep, max_length):
    columns = {"a": ["abcdefgh"[: n // 9] for n in range(81)], "b": ["stuvwxyz"[: n % 9] for n in range(81)]}
    before = run(of_pairs("byte") | Truncate(max_length, keep) | AppendEOD(), **columns)
    after = run(of_pairs("byte") | AppendEOD() | Truncate(max_length, keep), **columns)
    assert list(before["input_ids"]) == list(after["input_ids"])
    assert max(map(len, after["input_ids"])) == max_length


def test_a_pair_has_one_bos_and_its_template_is_no_text():
    row = run(of_pairs(BERT, special_tokens=False, add_bos=True), a=["a"], b=["b"])[0]
    assert (row["input_ids"], row["token_type_ids"]) == ([CLS, A, B], [0, 0, 1])
    assert run(of_pairs(BERT) | MinLength(3), a=["a", "a a"], b=["b", "b"])["a"] == ["a a"]


def test_only_a_wholly_empty_pair_is_dropped(tmp_path):
    bundle = of_pairs(BERT).process(bundle_of(a=["a", None, ""], b=["", "b", None]))
    assert counts(bundle["train"])["pairs with one empty text"] == 2
    write(bundle, tmp_path / "out", "parquet")
    (file,) = tmp_path.glob("*.parquet")
    assert pq.read_table(file)["input_ids"].to_pylist() == [[CLS, A, SEP, SEP], [CLS, SEP, B, SEP]]


def test_a_word_without_tokens_is_counted_and_shifts_nothing(caplog):
    recipe = IndexWords("tags", padding=None, unknown=None) | of_words(BERT) | AlignLabels()
    data = run(recipe, words=[["a", NOTHING, None, "b"]], tags=[["O", "O", "O", "PER"]])
    assert data["labels"] == [[-100, 0, 1, -100]]
    assert counts(data)["words without tokens"] == 2
    assert "2 words of 'words' gave no tokens" in caplog.text


def test_words_taken_for_sequences_warn_when_one_is_left_out(caplog):
    assert run(Tokenize("byte"), text=[["a", "b"]])["input_ids"] == [[[97], [98]]]
    assert not caplog.text
    assert run(Tokenize("byte"), text=[["a", "", "b"]])["input_ids"] == [[[97], [98]]]
    assert "later items have moved up" in caplog.text


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_labels_are_the_same_in_any_order(order):
    """Its tags are its ids, as a language model's labels are, and still the EOD is not learned."""
    pipes = [[AlignLabels(), Truncate(4), AppendEOD()][number] for number in order]
    recipe = of_words("byte") | pipes[0] | pipes[1] | pipes[2] | Pad()
    data = run(recipe, words=[["a", "b"], ["ab", "c", "d"]], tags=[[97, 98], [1, 2, 3]])
    assert data["labels"] == [[97, 98, -100, -100], [1, -100, 2, -100]]


def test_labels_after_padding_and_in_packed_rows():
    columns = {"words": [["ab"], ["c"]], "tags": [[1], [2]]}
    assert run(of_words("byte") | Pad(3, side="left") | AlignLabels(), **columns)["labels"] == [
        [-100, 1, -100],
        [-100, -100, 2],
    ]
    assert run(of_words("byte") | AlignLabels() | Pack(4), **columns)["labels"] == [[1, -100, 2, -100]]


def test_word_ids_from_elsewhere():
    assert run(AlignLabels(), input_ids=[[5, 6, 7]], word_ids=[[None, 1, 1]], tags=[[8, 9]])["labels"] == [
        [-100, 9, -100]
    ]
    with pytest.raises(InputError, match="has 1 for 2"):
        run(AlignLabels(), input_ids=[[5]], word_ids=[[1]], tags=[[8]])[0]


def test_the_collator_pads_each_field_its_own_way():
    data = run(of_words("byte", attention_mask=True) | AlignLabels(), words=[["ab"], ["c"]], tags=[[1], [2]])
    batch = data.collator.set_backend("raw")(list(data))
    assert [batch[name][1] for name in ("input_ids", "attention_mask", "labels")] == [[99, PAD], [1, 0], [2, -100]]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"words": [["a", ""]], "tags": [[1]]}, "has 1 for 2"),
        ({"words": [["a"]], "tags": [[1, 2]]}, "has 2 for 1"),
        ({"words": [["a"]], "tags": [None]}, "has 0 for 1"),
        ({"words": [["a"]], "tags": [["O"]]}, "IndexWords"),
        ({"words": [["a", "b"]], "tags": [[1, None]]}, "is missing"),
        ({"words": [["a"]], "tags": [1]}, "a list of tags"),
        ({"words": ["a b"], "tags": [[1, 2]]}, "needs lists of words"),
    ],
)
def test_rows_that_cannot_be_aligned(columns, message):
    with pytest.raises(InputError, match=message):
        run(of_words("byte") | AlignLabels(), **columns)[0]


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (lambda: Tokenize("byte", field_name="a") | AlignLabels(), "needs the word_ids"),
        (lambda: of_pairs("byte", is_split_into_words=True) | AlignLabels(), "holds pairs"),
        (lambda: of_words("byte") | Truncate(2, "tail") | AlignLabels(), "Put AlignLabels before"),
        (lambda: of_words("byte") | AlignLabels(new_field_name="tags") | AlignLabels(), "for each token already"),
        (lambda: of_words("byte") | AlignLabels(new_field_name="input_ids"), "would replace"),
        (lambda: of_words("byte", join_with=" "), "only one"),
        (lambda: Tokenize("byte", field_name="a", pair_field_name="c"), "lacks the field 'c'"),
        (lambda: of_pairs(BERT) | Truncate(3), "beside 3 special tokens"),
        (lambda: Truncate(3, field_name=[]), "a list of names"),
        (lambda: Tokenize(object()), "not as object"),
        (lambda: TokenizeChat(object()), "name or path"),
    ],
)
def test_recipes_that_are_refused(recipe, message):
    with pytest.raises(UsageError, match=message):
        run(recipe(), a=[["a"]], b=[["b"]], words=[["a"]], tags=[[1]])


def test_a_tokenizer_object_is_the_same_whatever_its_last_call_was():
    definition = json.loads(Path(file_of(BERT)).read_text("utf-8"))
    cutting = {"truncation": {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}}
    plain, used = (tokenizers.Tokenizer.from_str(json.dumps(definition | each)) for each in ({}, cutting))
    assert run(Tokenize(used) | Pad(5), text=["a b"])["input_ids"] == [[CLS, A, B, SEP, 0]]
    assert load_tokenizer(used) == load_tokenizer(plain)
    assert used.truncation is not None


def test_words_without_a_space_before_them_warn(caplog):
    run(of_words(BERT), words=[["a"]])
    assert not caplog.text
    run(of_words(both(ROBERTA)[0]), words=[["a"]])
    assert "add_prefix_space=True" in caplog.text


def two_fields():
    target = Tokenize("byte", field_name="b", new_field_name="target", attention_mask=True)
    return (Tokenize("byte", field_name="a") | target).process(bundle_of(a=["abcd"], b=["x"]))


@pytest.mark.parametrize("pipe", [lambda **o: Truncate(2, **o), AppendEOD, lambda **o: Pad(9, **o)])
def test_the_default_field_warns_of_others_until_they_are_named(pipe, caplog):
    pipe(field_name="input_ids").process(two_fields())
    (pipe(field_name="target") | pipe()).process(two_fields())
    assert not caplog.text
    assert pipe().process(two_fields())["train"]["target"] == [[120]]
    assert "field_name=['input_ids', 'target']" in caplog.text


def test_several_fields_are_changed_together_or_not_at_all():
    bundle, names = two_fields(), ["input_ids", "target"]
    with pytest.raises(UsageError, match="nope"):
        Truncate(1, field_name=[*names, "nope"]).process(bundle)
    row = (Truncate(3, field_name=names) | AppendEOD(field_name=names) | Pad(field_name=names)).process(bundle)[
        "train"
    ][0]
    assert [row[name] for name in (*names, "target_attention_mask")] == [[97, 98, EOD], [120, EOD, PAD], [1, 1, 0]]


@pytest.mark.parametrize(
    "recipe",
    [
        lambda: of_pairs("byte", attention_mask=True) | Shuffle(1) | Truncate(7),
        lambda: of_words("byte") | AlignLabels() | Truncate(7) | AppendEOD(),
    ],
)
def test_verify_replays_the_new_arguments(recipe, cli, small_batches):
    rows = [{"a": "a" * n, "b": "b" * (20 - n), "words": ["w" * n, "", "v"], "tags": [n, 1, 2]} for n in range(20)]
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def bundle():
        return recipe().process(load("in.jsonl", json_keys=["a", "b"], columns=["words", "tags"]))

    write(bundle(), "out/run", "parquet")
    (file,) = Path("out").glob("*.parquet")
    written, data = pq.read_table(file).to_pydict(), bundle()["train"]
    made = [name for name in data.get_field_names() if name not in rows[0]]
    assert len(made) == 3
    assert [written[name] for name in made] == [list(data[name]) for name in made]
    outcome = cli("verify", "out/run", "--source")
    assert outcome.status == 0, outcome.err
