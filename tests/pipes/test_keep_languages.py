import pickle
import sys

import pyarrow as pa
import pytest

from databundle.arrays.batch import DROPPED, Batch
from databundle.base.errors import UsageError
from databundle.pipes import keep_languages
from databundle.pipes.keep_languages import KeepLanguages

EN = "The river rises in the hills and flows through several small towns before it reaches the sea. "
DE = "Der Fluss entspringt in den Bergen und fließt durch mehrere kleine Städte, bevor er das Meer erreicht. "
ZH = "這條河發源於山區，流經幾個小鎮之後才進入大海，沿岸的風景非常美麗。"
HE = "הנהר מתחיל בהרים וזורם דרך כמה ערים קטנות לפני שהוא מגיע אל הים. "


def reason(pipe, cell):
    batch = pipe(Batch(pa.RecordBatch.from_pydict({"text": [cell]})))
    assert batch["text"].to_pylist() == ([] if batch.counts else [cell])
    return next((what.removeprefix(DROPPED) for _, what in batch.counts), None)


def test_each_dropped_document_is_counted_under_its_language():
    batch = KeepLanguages("en", "he")(Batch(pa.RecordBatch.from_pydict({"text": [DE, EN, ZH, HE, DE]})))
    assert batch["text"].to_pylist() == [EN, HE]
    assert batch.counts == {("", DROPPED + "language_de"): 2, ("", DROPPED + "language_zh"): 1}


@pytest.mark.parametrize("cell", ["", " \n", "12 + 7", None, []])
def test_a_document_without_words_has_no_language(cell):
    assert reason(KeepLanguages("en", threshold=0), cell) == "language_unknown"


def test_controls_tags_and_line_ends_do_not_mislead():
    refused = "".join(map(chr, [*range(32), *range(0x7F, 0xA0), 0xFDD0, 0xFDEF, 0xFFFE, 0x1FFFF, 0x10FFFF]))
    for text in (refused + DE, "if a <b " + DE, DE.replace(" ", "\r\n"), DE.split()):
        assert reason(KeepLanguages("de"), text) is None


def test_the_threshold_is_the_share_of_all_the_wanted_languages():
    mixed = [EN * 4, DE * 3]
    assert reason(KeepLanguages("en"), mixed) == "language_en_below_threshold"
    assert reason(KeepLanguages("en", "de"), mixed) is None
    assert reason(KeepLanguages("de", threshold=0.3), mixed) is None
    assert reason(KeepLanguages("fr", threshold=0), mixed) == "language_en"


def test_a_long_document_is_judged_whole(monkeypatch):
    monkeypatch.setattr(keep_languages, "_PIECE_BYTES", 200)
    assert reason(KeepLanguages("en"), EN * 5 + ZH * 30) == "language_zh"


@pytest.mark.parametrize(
    ("codes", "options", "message"),
    [
        (["eng"], {}, r"'eng' is unknown. The nearest are en \(English\)"),
        (["German"], {}, r"nearest are de \(German\)"),
        (["iw"], {}, r"nearest are he \(Hebrew\)"),
        (["?"], {}, "The codes are aa, "),
        ([], {}, "at least one"),
        ([["en", "de"]], {}, "argument of its own"),
        (["en"], {"threshold": 65}, "from 0 to 0.99"),
        (["en"], {"threshold": float("nan")}, "from 0 to 0.99"),
    ],
)
def test_bad_arguments_are_refused_at_once(codes, options, message):
    with pytest.raises(UsageError, match=message):
        KeepLanguages(*codes, **options)


def test_without_the_detector_it_names_the_extra(monkeypatch):
    keep_languages._languages.cache_clear()
    monkeypatch.setitem(sys.modules, "pycld2", None)
    with pytest.raises(UsageError, match=r"pip install .*\[curate\]"):
        KeepLanguages("en")


def test_its_description_rebuilds_it():
    described = pickle.loads(pickle.dumps(KeepLanguages("en", "de", threshold=0.5, field_name="body"))).describe()
    assert described["arguments"] == {"codes": ["de", "en"], "threshold": 0.5, "field_name": "body"}
    assert KeepLanguages(**described["arguments"]).describe() == described
    assert described["pycld2"][0].isdigit()
