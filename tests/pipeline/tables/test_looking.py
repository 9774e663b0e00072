import pickle

from databundle import DataBundle, DataSet, Instance, Vocabulary
from databundle.pipes import IndexWords, Tokenize


def bundle_of(**columns):
    return DataBundle(datasets={"train": DataSet(columns)})


def test_a_columns_repr_is_short():
    column = DataSet({"text": ["word " * 1000] * 5000})["text"]
    assert len(repr(column)) < 700 and repr(column).endswith("...,\n ... 4,990 more]")
    assert repr(DataSet({"x": [[1, "a"], {"b": None}, (1,)]})["x"]) == "[[1, 'a'], {'b': None}, (1,)]"


def test_a_long_cell_is_wrapped_and_says_how_long_it_is():
    data = DataSet({"text": ["word " * 1000, "word " * 9 + "end"], "ids": [list(range(1000)), []]})
    lines = repr(data).splitlines()
    assert len(lines) == 11 and len(set(map(len, lines))) == 1
    assert "... (5,000 characters)" in lines[6] and "... (1,000 items)" in lines[6] and "word end" in lines[9]
    assert repr(Instance(x=" " * 100)).splitlines()[3] == "|   |"
    page = data._repr_html_()
    assert page.count("<details>") == 2 and page.count("word ") == 1009 and "999]" in page


def test_the_work_does_not_grow_with_a_cell():
    endless = []
    endless.append(endless)
    row = Instance(text="x" * 10**6, lists=[[0] * 1000] * 10**5, endless=endless)
    assert len(repr(row)) < 4000 and len(row._repr_html_()) < 12000
    assert "(100,000 items)" in row._repr_html_()


def test_ids_are_shown_with_their_tokens():
    bundle = bundle_of(text=["<b> a\x1b"], label=["pos"])
    (IndexWords("text", "ids", split=True) | IndexWords("label", labels=["neg", "pos"])).process(bundle)
    data = bundle["train"]
    for shown in (data, data[0], data[:1]):
        assert "| 1:pos | 2:<b> 3:a\\x1b |" in repr(shown)
    for page in (each._repr_html_() for each in (bundle, data, data[0])):
        assert "&lt;b&gt;<sub>2</sub>" in page and "\x1b" not in page
    assert vars(pickle.loads(pickle.dumps(data[0]))) == {"fields": data[0].fields}
    assert "104:h 105:i" in repr(Tokenize("byte").process(bundle_of(text=["hi"]))["train"])


def test_looking_does_not_fix_a_vocabulary():
    vocab = Vocabulary().add("rare")
    assert "[2]" in repr(bundle_of(ids=[[2]]).set_vocab(vocab, "ids")["train"])
    assert vocab.update(["common"] * 2)["common"] == 2
