"""Bundles together with the loaders, the pipes and the writer."""

import json
from pathlib import Path

import pytest

from databundle import DataBundle, DataSet, IndexedDataset, write_megatron
from databundle.base.errors import InputError
from databundle.loaders import load
from databundle.pipes import AppendEOD, FixText, Pack, Pad, Shuffle, Split, Tokenize
from databundle.recipe.recipe import recipe_of


@pytest.fixture
def corpus(tmp_path, small_batches):
    texts = [f"Document {n} of the café." * (n % 4) for n in range(60)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return tmp_path / "in.jsonl"


def tokenized(bundle):
    return (Tokenize("byte") | AppendEOD()).process(bundle)


def pair(prefix):
    return [Path(f"{prefix}_text_document.{suffix}").read_bytes() for suffix in ("bin", "idx")]


ROUTES = {
    "pipes only": tokenized,
    "eager": lambda bundle: tokenized(bundle.apply_field(lambda text: text, "text", "text", num_proc=2)),
    "lazy": lambda bundle: tokenized(bundle.apply_field(lambda text: text, "text", "text", lazy=True)),
    "lazy in workers": lambda bundle: tokenized(bundle.apply(lambda row: row["text"], "text", 2, lazy=True)),
    "renamed": lambda bundle: tokenized(bundle).rename_field("input_ids", "ids").delete_field("text"),
    "copied": lambda bundle: (
        tokenized(bundle)
        .copy_field("input_ids", "ids")
        .set_vocab(bundle.get_vocab("input_ids"), "ids")
        .delete_field("input_ids")
    ),
    "gathered": lambda bundle: tokenized(bundle).set_dataset(bundle["train"][list(range(60))], "train"),
    "joined": lambda bundle: tokenized(bundle).set_dataset(bundle["train"][:9].concat(bundle["train"][9:]), "train"),
    "through Arrow": lambda bundle: tokenized(
        bundle.set_dataset(DataSet.from_arrow(bundle["train"].to_arrow()), "train")
    ),
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_the_notebook_and_the_command_write_the_same_files(corpus, cli, route):
    outcome = cli("preprocess", "--input", corpus, "--output-prefix", "command", "--tokenizer", "byte", "--append-eod")
    assert outcome.status == 0, outcome.err
    write_megatron(route(load(corpus)), "notebook")
    route(load(corpus)).save("saved")
    write_megatron(DataBundle.load("saved"), "reloaded")
    assert pair("notebook") == pair("reloaded") == pair("command")
    assert len(IndexedDataset("notebook_text_document")) == 45


def test_field_methods_stay_lazy_and_carry_the_marks(corpus):
    bundle = tokenized(load(corpus))
    marks = recipe_of(bundle["train"]).schema["input_ids"]
    bundle.copy_field("input_ids", "a").rename_field("input_ids", "b").copy_field("a", "c").copy_field("text", "c")
    recipe = recipe_of(bundle.delete_field("a")["train"])
    assert recipe.schema["b"] == marks and recipe.origin.arguments is not None
    assert recipe.fields() == list(bundle["train"][0]) == ["text", "b", "c"]
    assert recipe_of(bundle.apply_field(list, "b", "b")["train"]).schema["b"].eod is None


def test_ids_are_padded_with_their_own_pad_id(corpus, tmp_path):
    bundle = tokenized(load(corpus))
    vocab, part = bundle.get_vocab("input_ids"), bundle["train"][:2]
    pad_id = vocab.eod_id if vocab.pad_id is None else vocab.pad_id
    part.save(tmp_path / "part")
    bundle.rename_field("input_ids", "ids")
    for dataset, name in [
        (part, "input_ids"),
        (DataSet.load(tmp_path / "part"), "input_ids"),
        (bundle["train"], "ids"),
    ]:
        assert dataset.collator(dataset[:2])[name][0][-1] == pad_id != 0
    Pad(multiple_of=2, side="left", pad_token=7, field_name="ids").process(bundle)
    assert bundle["train"].collator(bundle["train"][:2])["ids"][0][0] == 7


def test_arranged_datasets_show_index_and_save(corpus, tmp_path):
    bundle = (Split([3, 1]) | Shuffle(seed=1) | Pack(16)).process(tokenized(load(corpus)))
    page, shown = bundle._repr_html_(), repr(bundle)
    bundle.save(tmp_path / "saved")
    loaded = DataBundle.load(tmp_path / "saved")
    assert "document_lengths" in page and repr(loaded) == shown
    assert loaded["valid"]["input_ids"] == bundle["valid"]["input_ids"] != []
    assert set(bundle.add_seq_len("input_ids")["train"]["seq_len"]) == {16}


def test_a_lazy_function_never_gets_a_stand_in_for_damaged_text(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": "\\ud83d"}\n')
    bundle = FixText().process(load(tmp_path / "a.jsonl").apply_field(str.strip, "text", "text", lazy=True))
    with pytest.raises(InputError, match=r"line 2: .*FixText before"):
        bundle["train"][0]


def test_no_scratch_files_are_left(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("DATABUNDLE_CACHE", str(tmp_path / "cache"))
    bundle = load(corpus).apply_field(str.upper, "text", "text")
    assert bundle["train"][-1]["text"].startswith("DOCUMENT 59")
    assert not list((tmp_path / "cache").iterdir())
