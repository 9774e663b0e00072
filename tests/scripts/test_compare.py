import csv
import io
import json
import sys

import pytest

from databundle import compare
from databundle.loaders import huggingface, load


@pytest.fixture
def corpora(tmp_path):
    for name, text in {"en.jsonl": "plain", "more.jsonl": "words", "lang=ja/a.jsonl": "日本語"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps({"text": text}) + "\n")


def test_each_input_is_a_corpus_unless_a_label_joins_them(cli, corpora):
    inputs = ["US English=en.jsonl", "lang=ja", "US English=more.jsonl", "ja=lang=ja/a.jsonl"]
    status, out, _ = cli("compare", "--input", *inputs, "--tokenizers", "byte", "--output-format", "csv")
    rows = [(row["corpus"], row["n_tokens"], row["n_chars"]) for row in csv.DictReader(io.StringIO(out))]
    assert (status, rows) == (0, [("US English", "10", "10"), ("lang=ja", "9", "3"), ("ja", "9", "3")])


def test_the_table_says_how_it_counted_and_the_chart_is_written(cli, corpora, tmp_path):
    status, out, _ = cli("compare", "--input", "en.jsonl", "--tokenizers", "byte", "--plot", "new/rates.PNG")
    assert status == 0
    assert "en.jsonl: 1 document, 5 bytes, 5 characters" in out
    assert "Counted without special tokens." in out
    assert (tmp_path / "new/rates.PNG").read_bytes().startswith(b"\x89PNG")
    assert "Counted with the" in cli("compare", "--input", "en.jsonl", "--tokenizers", "byte", "--special-tokens").out


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--plot", "chart.doc"], 2, ".png, .svg or .pdf"),
        (["--seed", "1"], 2, "--sample-size"),
        (["--sample-size", "5", "--seed", "-1"], 2, "--seed"),
        (["--json-keys", "a", "b"], 2, "one key"),
        (["--input", "x=absent.jsonl"], 1, "absent.jsonl does not exist"),
    ],
)
def test_mistakes_are_found_before_any_result(cli, corpora, flags, status, message):
    outcome = cli("compare", "--input", "en.jsonl", "--tokenizers", "byte", *flags)
    assert (outcome.status, outcome.out) == (status, "")
    assert message in outcome.err


def test_a_chart_without_matplotlib_names_the_extra(cli, corpora, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    outcome = cli("compare", "--input", "en.jsonl", "--tokenizers", "byte", "--plot", "rates.png")
    assert (outcome.status, outcome.out) == (2, "")
    assert "[plot]" in outcome.err


def test_cc100_names_are_the_configurations_of_a_dataset(cli, tmp_path, monkeypatch):
    assert huggingface.CC100 == "eson/cc100-samples"
    languages = {"en": ["Two lines", "of English."], "zh-Hans": ["简体中文"]}
    (dataset := tmp_path / "samples").mkdir()
    card = "---\nconfigs:\n"
    for language, lines in languages.items():
        (dataset / f"{language}.txt").write_text("\n".join(lines) + "\n")
        card += f"- config_name: {language}\n  data_files:\n  - split: train\n    path: {language}.txt\n"
    (dataset / "README.md").write_text(card + "---\n")
    monkeypatch.setattr(huggingface, "CC100", str(dataset))
    flags = ["--tokenizers", "byte", "--output-format", "json"]
    rows = json.loads(cli("compare", "--input", "cc100-en", "zh=cc100-zh-Hans", *flags).out)
    assert [(row["corpus"], row["n_documents"], row["n_tokens"]) for row in rows] == [
        ("cc100-en", 2, 20),
        ("zh", 1, 12),
    ]
    assert compare({"cc100-en": load("cc100-en")}, "byte").rows == rows[:1]
    absent = cli("compare", "--input", "cc100-xx", *flags)
    assert (absent.status, "zh-Hans" in absent.err) == (1, True)
