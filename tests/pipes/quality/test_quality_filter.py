import json
import pickle
import subprocess
import sys

import pyarrow as pa
import pytest

from databundle import DataBundle, DataSet
from databundle.arrays.batch import Batch
from databundle.base.errors import UsageError
from databundle.pipes.quality.catalog import rule_set
from databundle.pipes.quality.pipe import EDITED, SPACELESS, QualityFilter

ALL_FOUR = ("gopher-repetition", "gopher-quality", "c4:filter_no_terminal_punct=false", "fineweb")
PROSE = """The river rises in the hills and runs south through several quiet market towns.
Barges once carried wool along it, though railways later took most of that trade.
Today people come to watch herons hunting among reeds beside an old stone bridge.
Floods have shaped every village here, leaving rich soil behind after each winter.
Local farmers still grow barley, beans and apples with little need for irrigation."""
CHINESE = """这条河发源于北方的山区，向南流经好几个安静的集镇，最后汇入一片宽阔的湖泊之中。
从前商人用木船沿河运送羊毛和茶叶，后来铁路修通，大部分生意便转到了陆地上面去了。
如今游客来到这里，是为了在古老的石桥旁边，观看苍鹭在芦苇丛中耐心地捕捉小鱼。"""
THAI = "แม่น้ำสายนี้มีต้นกำเนิดบนภูเขา และไหลลงใต้ผ่านเมืองเล็กหลายแห่ง ก่อนจะออกสู่ทะเล"
JAPANESE = "この川は北の山から流れ出し、いくつかの静かな町を通って海へ向かいます。"


def judged(pipe, texts):
    verdicts = pipe.judge(Batch(pa.record_batch({"text": pa.array(texts, pa.large_string())})))
    reasons = [[None, *verdicts.reasons][code] for code in verdicts.codes]
    return reasons, texts if verdicts.edited is None else verdicts.edited.to_pylist(), verdicts.counts


@pytest.mark.parametrize(
    "version", [lambda pipe: pipe, QualityFilter.plain, lambda pipe: pickle.loads(pickle.dumps(pipe))]
)
def test_each_set_sees_what_the_one_before_leaves(version):
    menu = PROSE + "\nHome\nHome"
    texts = ["", menu, "hello world", PROSE, PROSE + "\nIt has a { in it.", None]
    reasons, after, counts = judged(version(QualityFilter(*ALL_FOUR)), texts)
    assert reasons == ["empty", None, "top_2_gram", None, "curly_bracket", "empty"]
    assert after[1:5] == [PROSE, *texts[2:5]]
    assert counts[EDITED] == 1
    repeated = [PROSE + "\nMain menu" * 2]
    assert judged(version(QualityFilter("fineweb", "c4")), repeated)[0] == ["char_dup_ratio"]
    assert judged(version(QualityFilter("c4", "fineweb")), repeated)[0] == [None]
    assert judged(version(QualityFilter(*ALL_FOUR)), [])[0] == []


def test_word_rules_spare_scripts_without_spaces():
    pipe = QualityFilter(*ALL_FOUR[:2])
    for version in (pipe, pipe.plain()):
        reasons, _, counts = judged(version, [CHINESE, THAI, JAPANESE, "\n".join([THAI] * 3), "Tokyo is written 東京."])
        assert reasons == [None, None, None, "dup_line_frac", "top_2_gram"]
        assert counts[SPACELESS] == 4


def test_it_filters_a_bundle_and_refuses_lists():
    bundle = DataBundle(datasets={"train": DataSet({"body": ["short", PROSE], "lists": [["a"], ["b"]]})})
    assert QualityFilter(*ALL_FOUR, field_name="body").process(bundle)["train"]["body"] == [PROSE]
    with pytest.raises(UsageError, match="needs whole texts"):
        list(QualityFilter("c4", field_name="lists").process(bundle)["train"]["lists"])


def test_specs_set_parameters():
    repetition = rule_set("gopher-repetition:top_n_grams=(2,.5),(3,1),dup_line_frac=none,dup_n_grams=")
    assert (repetition.top_n_grams, repetition.dup_line_frac, repetition.dup_n_grams) == (((2, 0.5), (3, 1)), None, ())
    quality = rule_set("gopher-quality:stop_words=der,die,und,min_doc_words=5")
    assert (quality.stop_words, quality.min_doc_words) == (("der", "die", "und"), 5)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("gopher", "no rule set 'gopher'"),
        ("c4:words=3", "no parameter 'words'"),
        ("c4:filter_policy", "one value"),
        ("c4:filter_policy=true,filter_policy=false", "one value"),
        ("c4:filter_policy=1", "true or false"),
        ("c4:min_words_per_line=2.5", "a whole number"),
        ("fineweb:line_punct_thr=nan", "a number"),
        ("gopher-quality:stop_words=[der,die]", "bare items"),
        ("gopher-repetition:top_n_grams=2", "pairs such as"),
        ("gopher-repetition:top_n_grams=(0,1)", "at least 1"),
    ],
)
def test_a_bad_spec_is_refused_at_once(spec, message):
    with pytest.raises(UsageError, match=message):
        QualityFilter(spec)


def test_the_description_has_every_parameter_and_survives_json():
    description = QualityFilter(*ALL_FOUR).describe()
    assert json.loads(json.dumps(description)) == description
    assert description["rules"][1]["min_doc_words"] == 50
    assert description["rules"][2]["filter_no_terminal_punct"] is False


def test_without_numba_it_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    with pytest.raises(UsageError, match=r"pip install .*\[curate\]"):
        QualityFilter("c4")


def test_importing_the_pipes_imports_no_numba():
    program = "import sys, databundle.pipes, databundle.pipes.quality.pipe; sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_a_cached_kernel_follows_a_helper_in_another_file(tmp_path):
    head = "from databundle.pipes.quality.compiling import INT, kernel\n"
    (tmp_path / "caller.py").write_text(
        head + "from helper import number\n@kernel(INT)\ndef call(x):\n    return number() + x\n"
        "print(call(0), len(call.stats.cache_hits))"
    )

    def run(number):
        (tmp_path / "helper.py").write_text(head + f"@kernel()\ndef number():\n    return {number}\n")
        return subprocess.check_output([sys.executable, "-B", tmp_path / "caller.py"], text=True).split()

    assert [run(1), run(1), run(2)] == [["1", "0"], ["1", "1"], ["2", "0"]]
