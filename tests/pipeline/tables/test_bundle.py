import json

import pytest

from databundle import DataBundle, DataSet, Vocabulary
from databundle.loaders import load


@pytest.fixture
def bundle():
    train = DataSet({"words": [["b", "a"], ["c"], ["d", "e"]], "target": [0, 1, 0]})
    vocab = Vocabulary().update("bacde")
    return DataBundle({"words": vocab}, {"train": train, "dev": DataSet({"words": [["a"]]})})


def content(bundle):
    return {name: list(dataset) for name, dataset in bundle.iter_datasets()}, dict(bundle.iter_vocabs())


def test_repr(bundle):
    assert repr(bundle) == (
        "In total 2 datasets:\n\ttrain has 3 instances.\n\tdev has 1 instances.\n"
        "In total 1 vocabs:\n\twords has 7 entries.\n"
    )
    assert repr(DataBundle(bundle.vocabs)) == "In total 1 vocabs:\n\twords has 7 entries.\n"
    assert repr(DataBundle()) == ""


def test_members(bundle, caplog):
    test, vocab = DataSet(), Vocabulary()
    assert DataBundle(datasets=bundle.datasets).datasets is bundle.datasets
    assert bundle.set_dataset(test, "test").set_vocab(vocab, "target") is bundle
    assert bundle["test"] is bundle.get_dataset("test") is test
    assert bundle.get_vocab("target") is bundle.get_vocab(name="target") is vocab
    assert (bundle.get_dataset_names(), bundle.get_vocab_names()) == (["train", "dev", "test"], ["words", "target"])
    assert bundle.delete_dataset("test").delete_dataset("dev").delete_dataset("x").delete_vocab("x") is bundle
    assert (bundle.num_dataset, bundle.num_vocab, "train" in bundle, "dev" in bundle) == (1, 2, True, False)
    with pytest.raises(KeyError) as caught:
        bundle.get_dataset("x")
    assert caught.value.args == ("DataBundle do NOT have DataSet named x. It should be one of dict_keys(['train']).",)
    assert caught.value.args[0] in caplog.text
    with pytest.raises(KeyError, match="do NOT have Vocabulary named x"):
        bundle.get_vocab("x")
    for call in (bundle.set_dataset, bundle.set_vocab):
        with pytest.raises(AssertionError, match="comes first"):
            call("name", test)
    with pytest.raises(AssertionError, match="vocabs come first"):
        DataBundle({"train": test})


def test_fields_and_their_vocabs(bundle):
    assert bundle.copy_field("words", "raw").rename_field("words", "tokens").add_seq_len("raw") is bundle
    assert bundle.get_vocab_names() == ["tokens"]
    assert bundle["dev"][0] == {"raw": ["a"], "tokens": ["a"], "seq_len": 1}
    assert bundle.rename_field("tokens", "raw", rename_vocab=False).get_vocab_names() == ["tokens"]
    assert bundle.rename_field("tokens", "target").get_vocab_names() == ["target"]  # No split has "tokens".
    assert bundle.delete_field("target", delete_vocab=False).num_vocab == 1
    assert bundle.delete_field("target").num_vocab == 0
    assert bundle["train"].get_field_names() == ["raw", "seq_len"]


CALLS = {
    "copy_field": lambda bundle, name, **options: bundle.copy_field(name, "new", **options),
    "rename_field": lambda bundle, name, **options: bundle.rename_field(name, "new", **options),
    "delete_field": lambda bundle, name, **options: bundle.delete_field(name, **options),
    "add_seq_len": lambda bundle, name, **options: bundle.add_seq_len(name, **options),
    "apply_field": lambda bundle, name, **options: bundle.apply_field(str, name, "new", **options),
    "apply_field_more": lambda bundle, name, **options: bundle.apply_field_more(lambda _: {"a": 1}, name, **options),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_missing_fields(bundle, call):
    before = content(bundle)
    with pytest.raises(KeyError, match=r"^target not found DataSet:dev\.$"):
        call(bundle, "target", ignore_miss_dataset=False)
    with pytest.raises(KeyError, match=r"No split has the field 'wrods'. The fields are \['target', 'words'\]"):
        call(bundle, "wrods")
    assert content(bundle) == before


def test_what_the_apply_methods_return(bundle):
    assert bundle.apply_field(len, "words", "n").apply(lambda row: -row["n"], "minus").apply(id, None) is bundle
    assert bundle.apply_field_more(lambda target: {"t": str(target)}, "target") == {"train": {"t": ["0", "1", "0"]}}
    results = bundle.apply_more(lambda row: {"twice": 2 * row["n"]}, modify_fields=False, progress_bar=None)
    assert results == {"train": {"twice": [4, 2, 4]}, "dev": {"twice": [2]}}
    assert bundle["train"][1] == {"words": ["c"], "target": 1, "n": 1, "minus": -1, "t": "1"}


@pytest.mark.parametrize(
    "call",
    [
        lambda bundle: bundle.apply_field(len, "words", "words"),
        lambda bundle: bundle.apply_more(lambda row: {"n": len(row["words"])}),
        lambda bundle: bundle.drop(lambda row: len(row["words"])),
        lambda bundle: bundle.add_seq_len("words"),
    ],
)
def test_a_failure_in_the_last_split_changes_nothing(bundle, call):
    before = content(bundle.set_dataset(DataSet({"words": [["a"], None]}), "test"))
    with pytest.raises(TypeError, match="row 1 of the split 'test'"):
        call(bundle)
    assert content(bundle) == before


def test_a_dataset_under_two_names_is_processed_once():
    dataset = DataSet({"n": [1]})
    bundle = DataBundle(datasets={"a": dataset, "b": dataset}).set_pad("n", 5, backend="raw").rename_field("n", "m")
    assert bundle.apply_field_more(lambda m: {"m": m + 1}, "m") == {"a": {"m": [2]}, "b": {"m": [2]}}
    assert dataset.collator([{"m": [1]}, {"m": []}]) == {"m": [[1], [5]]}


def test_drop_and_emptied_splits(bundle):
    kept = bundle.drop(lambda row: len(row["words"]) == 1, inplace=False)
    assert (len(kept["train"]), len(kept["dev"]), len(bundle["dev"])) == (2, 0, 1)
    assert kept.get_vocab("words") is bundle.get_vocab("words")
    assert kept.apply_field(len, "words", "n", num_proc=2)["dev"]["n"] == []
    assert kept.apply_more(lambda row: {"a": 1}) == {"train": {"a": [1, 1]}, "dev": {}}
    assert bundle.drop(lambda row: True) is bundle and len(bundle["train"]) == 0


def test_pad_settings(bundle):
    bundle.apply_field(lambda words: [9] * len(words), "words", "ids").set_ignore("words", "cu_seqlens")
    bundle.set_pad("target", None).set_vocab(Vocabulary(padding=None), "target")
    assert list(bundle["dev"].collator([bundle["dev"][0]])) == ["ids"]
    with pytest.raises(KeyError, match="No split has"):
        bundle.set_pad("idz")
    bundle["dev"].set_pad(("ids", "part"))
    with pytest.raises(KeyError, match="overlaps"):
        bundle.set_pad("ids", -1)
    train = bundle["train"]
    assert train.collator.set_backend("raw")(train[:2]) == {"target": [0, 1], "ids": [[9, 9], [9, 0]]}


def test_progress_descriptions(bundle, monkeypatch):
    from databundle.base import terminal
    from databundle.tables import applying

    bars = []

    def spy(total, description, **options):
        bars.append((description, options["show"]))
        return terminal.progress_bar(total, description, **options)

    monkeypatch.setattr(applying, "progress_bar", spy)
    bundle.apply_field(str, "target", None, progress_desc="Work")
    bundle.apply_field(str, "target", None, show_progress_bar=False).apply_field(str, "target", None, progress_bar="no")
    assert bars == [("Work for `train`", True), ("Processing", False), ("Processing", False)]


def test_text_stays_text_on_show():
    attack = "<script>\x1b[2J"
    bundle = DataBundle({attack: Vocabulary()}, {attack: DataSet({attack: [attack, [attack]]})})
    for page in (bundle._repr_html_(), bundle[attack]._repr_html_()):
        assert "&lt;script&gt;" in page and "<script" not in page and "\x1b" not in page
    assert "\x1b" not in repr(bundle) + repr(bundle[attack]) + repr(bundle[attack][0])


def test_showing_a_large_bundle_starts_no_long_job(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text((json.dumps({"text": "word " * 100}) + "\n") * 3000)
    calls = []
    bundle = load(path).apply_field(calls.append, "text", "none", lazy=True)
    assert repr(bundle) == "In total 1 datasets:\n\ttrain has ? instances.\n" and not calls
    assert repr(bundle["train"]).endswith("+\n5 of ? rows") and len(calls) == 5
    assert len(bundle["train"]) == 3000 and len(calls) == 5
    assert "3000 instances" in repr(bundle)
    assert "ZeroDivisionError" in repr(bundle.apply(lambda row: 1 / 0, "x", lazy=True)["train"])


def test_a_small_file_is_counted_on_show(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n' * 3)
    assert "train has 3 instances" in repr(load(tmp_path / "a.jsonl"))
