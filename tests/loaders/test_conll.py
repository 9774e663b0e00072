"""CoNLL columns."""

import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from databundle import DataBundleError
from databundle.loaders import ConllLoader, load

NEWS = """-DOCSTART- -X- -X- O

Ada NNP B-NP B-PER
sings VBZ B-VP O

# # I-NP O
12 CD I-NP O
-DOCSTART- -X- -X- O
Oslo NNP B-NP B-LOC"""
WORDS = [["Ada", "sings"], ["#", "12"], ["Oslo"]]
TAGS = [["B-PER", "O"], ["O", "O"], ["B-LOC"]]
TREEBANK = """# sent_id = 1
# text = Vete a New York
1-2|Vete|_|_|_|_|_|_|_|_
1|Ve|ir|VERB|_|_|0|root|_|_
2|te|tú|PRON|_|_|1|obj|_|_
2.1|va|ir|VERB|_|_|_|_|_|_
3|New York|New York|PROPN|_|_|1|obl|_|_

# text = #
1|#|#|SYM|_|_|0|root|_|_
""".replace("|", "\t")
SAVED_AS = {
    "spaces": NEWS,
    "tabs": NEWS.replace(" ", "\t"),
    "Windows": "\ufeff" + NEWS.replace("\n", "\r\n"),
    "aligned": NEWS.replace(" ", "   ").replace("\n", " \n"),
    "tabs on empty lines": NEWS.replace(" ", "\t").replace("\n\n", "\n\t\t\t\n\n") + "\n\n\n",
}


def counts(found):
    return {what: sum(batch.counts["", what] for batch in found.batches) for b in found.batches for _, what in b.counts}


@pytest.mark.parametrize("text", SAVED_AS.values(), ids=SAVED_AS)
def test_the_first_and_last_columns_are_words_and_tags(read, write, any_batches, text):
    found = read(write("news.conll", text))
    assert (found["words"], found["tags"]) == (WORDS, TAGS)
    assert counts(found) == {"records read": 3, "document marks skipped": 2}


def test_columns_are_named_and_chosen(read, write):
    path, headers = write("news.txt.gz", gzip.compress(NEWS.encode())), ["word", "pos", "chunk", "ner"]
    assert load(path, format="conll", headers=headers)["train"].get_field_names() == sorted(headers)
    assert load(path, format="conll", headers=headers, columns="*")["train"].get_field_names() == sorted(headers)
    found = read(path, format="conll", headers=headers, columns={"ner": "tags"})
    assert (found.recipe.fields(), found["tags"], found.lines) == (["tags"], TAGS, [3, 6, 9])
    assert read(path, format="conll", columns={1: "pos"}, limit=2)["pos"] == [["NNP", "VBZ"], ["#", "CD"]]


def test_a_treebank(read, write, any_batches):
    path = write("es.CONLLU", TREEBANK)
    found = read(path)
    assert found["form"] == [["Ve", "te", "New York"], ["#"]] and found["head"] == [["0", "1", "1"], ["0"]]
    assert counts(found) == {"records read": 2, "comment lines skipped": 3, "ranges and empty nodes skipped": 2}
    assert read(path, json_keys="text").texts == ["Vete a New York", "#"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("# sent_id = 1\na B C O\n", ["a"]),
        ("# note\na\tO\n", ["a"]),
        ("# id 7f\tdomain=en\na _ _ O\n", ["a"]),
        ("#begin document (x)\na O\n#end document\n", ["a"]),
        ("# only a comment\n\na O\n", ["a"]),
        ("#tag\tO\n#\tO\n", ["#tag", "#"]),
        ("# O\n", ["#"]),
        ("\u3000 O\n\xa0 O\n\u2028 O\n", ["\u3000", "\xa0", "\u2028"]),
        ("a\tO\n \tO\n", ["a", " "]),
    ],
)
def test_comments_and_words_that_look_like_none(read, write, text, words):
    assert read(write("a.conll", text))["words"] == [words]


def test_a_bad_line_takes_its_whole_sentence(read, write, any_batches):
    path = write("a.conll", b"a O\n\nb O\nc\n\nd O\n\xff O\n\nNew York O\n\ne O\n")
    with pytest.raises(DataBundleError, match=r"a.conll, line 4: The line has the columns \['c'\]"):
        read(path)
    found = read(path, on_error="skip")
    assert found["words"] == [["a"], ["e"]]
    assert found.reasons == [(4, "bad CoNLL"), (7, "invalid bytes"), (9, "bad CoNLL")]


@pytest.mark.parametrize("text", ["1 a O\n2 b O\n", "doc 0 0 a NN O\n", "a,O\n"])
def test_unclear_columns_are_not_guessed(read, write, text):
    with pytest.raises(DataBundleError, match="Name them all in order with headers"):
        read(write("a.conll", text))


def test_a_folder_gives_conll_only_on_request(write, tmp_path):
    write("train.conll", NEWS), write("dev.conll", "a O")
    assert {name: len(data) for name, data in load(tmp_path, format="conll").datasets.items()} == {"train": 3, "dev": 1}
    write("train.jsonl", '{"text": "a"}')
    assert load(tmp_path)["train"]["text"] == ["a"]


def test_fastnlps_loader(write):
    path = write("train.txt", NEWS + "\n\nwider NN B-NP O extra\n\nshort\n")
    data = ConllLoader(["raw_words", "target"], indexes=[0, 3], dropna=True).load(path)["train"]
    assert data["raw_words"] == [*WORDS, ["wider"]] and data["target"] == [*TAGS, ["O"]]
    with pytest.raises(DataBundleError, match="line 13"):
        ConllLoader(["raw_words", "pos"]).load(path)
    with pytest.raises(DataBundleError, match="a column of its own"):
        ConllLoader(["a", "b"], indexes=[0])


_CELL = st.text("a#é\u3000\x0b\x85-1.", min_size=1, max_size=3)


@given(st.lists(st.lists(st.tuples(_CELL, _CELL), min_size=1, max_size=4), max_size=8), st.sampled_from(" \t"))
def test_what_is_written_is_read(read, write, small_batches, sentences, gap):
    found = read(write("a.conll", "\n".join("".join(f"{w}{gap}{t}\n" for w, t in each) for each in sentences)))
    assert [list(zip(*row, strict=True)) for row in zip(found["words"], found["tags"], strict=True)] == sentences
