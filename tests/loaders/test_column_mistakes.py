"""What `load` says of columns that it cannot give."""

import json
from pathlib import Path

import pytest

from databundle import DataBundleError, DataSet
from databundle.loaders import JsonLoader, load

FILES = {"a.jsonl": '{"sentence": "a", "label": "x"}', "a.csv": "sentence,label\na,x"}


@pytest.mark.parametrize("name", FILES)
def test_each_remedy_works(read, write, name):
    path = write(name, FILES[name])
    with pytest.raises(DataBundleError, match=r'json_keys=\[\] reads it alone, and columns="\*" reads all'):
        read(path, columns=["sentence", "label"])
    for options in ({"columns": ["sentence", "label"], "json_keys": []}, {"columns": "*"}, {"columns": ["*"]}):
        assert read(path, **options)["label"] == ["x"]
    with pytest.raises(DataBundleError, match="Did you mean columns='label'") as typo:
        read(path, json_keys="sentence", columns="lable")
    assert "headers" not in str(typo.value) and "skip" not in str(typo.value)
    with pytest.raises(DataBundleError, match="belongs in optional_columns"):
        read(path, json_keys="sentence", columns="score")
    with pytest.raises(DataBundleError, match="optional_columns takes names"):
        read(path, optional_columns="*")


def test_a_saved_bundle(tmp_path):
    DataSet({"label": [1]}).save(folder := tmp_path / "saved")
    for path in (folder, folder / "bundle.json", folder / "*"):
        assert load(path, columns="label")["train"]["label"] == [1]
    with pytest.raises(DataBundleError, match="no field 'lable'"):
        load(folder, columns="lable")
    with pytest.raises(DataBundleError, match="rename_field"):
        load(folder, columns={"label": "target"})
    with pytest.raises(DataBundleError, match=r"with its own splits.*load\('.*saved'\)"):
        load({"train": folder})
    with pytest.raises(DataBundleError, match=r"DataBundle\.load"):
        JsonLoader().load(folder)


def test_all_columns_are_written(cli, write):
    path = write("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b", "meta": {"lang": "de"}}\n')
    flags = ["--tokenizer", "byte", "--no-append-eod", "--output-format", "jsonl", "--columns", "*"]
    assert (outcome := cli("preprocess", "--input", path, "--output-prefix", "out/a", *flags)).status == 0, outcome.err
    (written,) = Path("out").glob("*.jsonl")
    assert list(map(json.loads, written.read_text().splitlines())) == [
        {"input_ids": [97], "text": "a", "label": 1, "meta": None},
        {"input_ids": [98], "text": "b", "label": None, "meta": {"lang": "de"}},
    ]
    assert cli("verify", "out/a", "--source").status == 0
