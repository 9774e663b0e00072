"""Verdict, reason and edited text of every rule set against datatrove's, which is given our words and sentences.

We depart from it in two ways. Spaceless scripts are spared some rules, which is turned off here by marking no text as
spaceless. And where datatrove divides by a count of no words, we drop the document as `empty`.

For a larger run: QUALITY_SAMPLE=corpus.jsonl QUALITY_SAMPLE_MB=10 pytest -s tests/integration/test_quality_rules.py
"""

import json
import os
import random
from collections import Counter
from importlib import import_module
from itertools import accumulate, pairwise
from pathlib import Path
from string import ascii_lowercase

import numpy as np
import pytest

from databundle.arrays.ragged import Ragged
from databundle.pipes.quality.catalog import RULE_SETS
from databundle.pipes.quality.sentences import sentences
from databundle.pipes.quality.words import words

pytest.importorskip("datatrove")

from datatrove.data import Document
from datatrove.pipeline import filters
from datatrove.utils.word_tokenizers import WordTokenizer

pytestmark = pytest.mark.filterwarnings("ignore:Mean of empty slice", "ignore:invalid value")  # datatrove's.

ROOT = Path(__file__).parents[2]
THEIRS = {
    "gopher-repetition": filters.GopherRepetitionFilter,
    "gopher-quality": filters.GopherQualityFilter,
    "c4": filters.C4QualityFilter,
    "fineweb": filters.FineWebQualityFilter,
}
OTHER_PARAMETERS = {
    "gopher-repetition": [
        {"dup_para_frac": 0, "dup_line_frac": None, "dup_line_char_frac": 0.5, "dup_para_char_frac": 0.6},
        {"top_n_grams": ((1, 0.3), (5, 0.2)), "dup_n_grams": ((2, 0.3), (12, 0.02))},
    ],
    "gopher-quality": [
        {"min_doc_words": None, "max_doc_words": 90, "min_avg_word_length": 0, "max_non_alpha_words_ratio": 0.5},
        {"min_doc_words": 5, "max_symbol_word_ratio": 0, "stop_words": ("a", "été", "The"), "min_stop_words": 1},
    ],
    "c4": [
        {"filter_no_terminal_punct": False},
        {"split_paragraph": False, "min_num_sentences": 3, "max_word_length": 12},
        {"remove_citations": False, "filter_lorem_ipsum": False, "filter_javascript": False, "max_word_length": -1},
        {"filter_curly_bracket": False, "filter_policy": False, "min_num_sentences": -1, "min_words_per_line": -1},
    ],
    "fineweb": [
        {"line_punct_exclude_zero": True, "short_line_length": 10, "char_duplicates_ratio": 0.1},
        {"stop_chars": ("!", "...", "e"), "line_punct_thr": 0.05, "short_line_thr": 1, "new_line_ratio": 0.1},
    ],
}


class OurSplitter(WordTokenizer):
    def word_tokenize(self, text):
        return words(text)

    def sent_tokenize(self, text):
        return list(sentences(text))

    def span_tokenize(self, text):
        return list(pairwise(accumulate(map(len, sentences(text)), initial=0)))


SPLITTER = OurSplitter()


def their_outcome(step, text):
    document = Document(text=text, id="0")
    try:
        verdict = step.filter(document)
    except ZeroDivisionError:
        assert not words(text)
        return "empty", None
    return (None, document.text) if verdict is True else (verdict[1], None)


def rule_set(name, **parameters):
    module, class_name = RULE_SETS[name]
    return getattr(import_module(f"databundle.pipes.quality.{module}"), class_name)(**parameters)


def compare(name, texts):
    """Returns how often each reason was given, with the default parameters and with each of the others."""
    tallies = []
    for parameters in [{}, *OTHER_PARAMETERS[name]]:
        rules, step = rule_set(name, **parameters), THEIRS[name](language=SPLITTER, **parameters)
        codes, edited = rules.fast(Ragged.of_texts(texts), np.zeros(len(texts), bool))
        reasons = [rules.reasons[code - 1] if code else None for code in codes]
        for text, reason, after in zip(texts, reasons, texts if edited is None else edited.texts(), strict=True):
            assert (reason, None if reason else after) == their_outcome(step, text), (parameters, text[:2000])
        tallies.append(Counter(reasons))
    return tallies


@pytest.fixture(scope="module")
def generated():
    """Clean prose, and prose with one fault at strengths on both sides of its threshold."""
    draw = random.Random(0)

    def some(count, shortest=4, longest=7):
        return ["".join(draw.choices(ascii_lowercase, k=draw.randint(shortest, longest))) for _ in range(count)]

    def lines(count, size=8, **lengths):
        return [
            " ".join(["The", *some(size, **lengths), draw.choice(["of", "and", "with"])]) + "." for _ in range(count)
        ]

    texts = ["", " ", "\n", "\n\n\u3000", "#", "... !", "hello world", "今天天气很好。\n我们去公园。", "วันนี้อากาศดีมาก"]
    texts += [
        " ".join(some(60)),
        "\n".join(lines(8, shortest=1, longest=2)),
        "\n".join(lines(8, shortest=14, longest=16)),
    ]
    for size in range(2, 11):
        for phrases, copies in [(1, 3), (1, 4), (1, 6), (1, 12), (2, 2), (2, 3), (3, 2)]:
            parts = [some(size, 5, 5) for _ in range(phrases)] * copies
            gap = max(1, (draw.choice([110, 130, 150]) - size * len(parts)) // len(parts))
            texts.append(" ".join(word for part in parts for word in part + some(gap, 5, 5)))
        for filler in range(3 * size, 7 * size, size // 2):
            phrase = some(size, 5, 5)
            texts.append(" ".join(phrase + some(filler, 5, 5) + phrase))
    faults = [
        *["- {}", "• {}", "{}..", "{}…", "{} # # #", "{} ... ... ... x", "{} 1 22 333 4444", "{}\n\n\n\n\n", "{}\r"],
        *[
            "{}\nYes.\nNo.\n{:.9}",
            "{} and",
            "{} [1][]",
            "[edit] {}[٣]",
            "{}[citation needed]",
            " \xa0{}\u2003",
            "{} été!",
        ],
        *[
            "Lorem Ipsum {}",
            "{{ {}",
            "JavaScript {{ {}",
            "We use coo\u212aies. {}",
            "{}\u2028x\x85y\x1c",
            "x" * 1001 + " {}",
        ],
    ]
    for fault in faults:
        for count in (1, 3, 4, 9, 10):
            texts.append("\n".join([*(fault.format(line, line) for line in lines(count)), *lines(10 - count)]))
    for separator in ("\n", "\n\n"):
        for size in (1, 8, 40):
            texts += [separator.join(lines(8) + lines(1, size) * copies) for copies in (2, 3, 5, 7)]
    marks = [
        *" \n\r\t\x1f\x85\u2029.!?'\"#-•…[]{1İé。字😀",
        "\n\n",
        ". ",
        "...",
        " the ",
        " of ",
        "word",
        " Two words ",
    ]
    return texts + ["".join(draw.choices(marks, k=draw.randrange(120))) for _ in range(100)]


@pytest.fixture(scope="module")
def real():
    if path := os.environ.get("QUALITY_SAMPLE"):
        return spread_over(Path(path), float(os.environ.get("QUALITY_SAMPLE_MB", 10)) * 1e6)
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))[:8], *sorted(ROOT.glob("pipes/*.py"))[:4]]
    sections = [section for page in pages for section in page.read_text("utf-8").split("\n## ")]
    return sections + spread_over(ROOT / "examples/sample.jsonl", 1e6)


def spread_over(path, size):
    """The texts of about `size` bytes of lines, each line as likely as any other."""
    draw, share = random.Random(0), size / path.stat().st_size
    with path.open("rb") as file:
        return [json.loads(line)["text"] for line in file if draw.random() < share]


@pytest.mark.parametrize("name", THEIRS)
def test_generated_documents_reach_every_reason_and_fare_the_same(name, generated):
    by_default, *others = compare(name, generated)
    reached = set(by_default)
    if name == "gopher-quality":  # By default, one takes 100,000 words, and another rule comes before the other.
        reached |= {"gopher_long_doc", "empty"} & set(others[0])
    assert reached == {None, *rule_set(name).reasons}


@pytest.mark.parametrize("name", THEIRS)
def test_real_documents_fare_the_same(name, real):
    tallies = compare(name, real)
    print(f"\n{name}: {len(real)} documents, {sum(len(text.encode()) for text in real)} bytes: {dict(tallies[0])}")
    assert 0 < sum(tally[None] for tally in tallies) < len(tallies) * len(real)
