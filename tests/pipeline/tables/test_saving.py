import json

import pyarrow as pa
import pytest

from databundle import DataBundle, DataSet, Vocabulary
from databundle.base.errors import InputError, UsageError


@pytest.fixture
def bundle():
    splits = {"../train": DataSet({"ids": [[2, 3], [4]], "text": ["a", "b"]}), "dev": DataSet({"ids": []})}
    return DataBundle({"ids": Vocabulary().update(["a\t", 1])}, splits).set_pad("ids", -1, backend="raw")


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_round_trip(bundle, tmp_path):
    bundle.set_ignore("text").save(tmp_path / "saved")
    loaded = DataBundle.load(tmp_path / "saved")
    assert repr(loaded) == repr(bundle) and loaded["dev"].get_field_names() == ["ids"]
    assert list(loaded.get_vocab("ids")) == list(bundle.get_vocab("ids"))
    assert loaded["../train"].collator(loaded["../train"]) == {"ids": [[2, 3], [4, -1]]}
    with pytest.raises(UsageError, match=r"DataBundle\.load"):
        DataSet.load(tmp_path / "saved")


def test_loading_maps_the_files(tmp_path):
    DataSet({"text": ["a" * 1000] * 1000}).save(tmp_path)
    before = pa.total_allocated_bytes()
    dataset = DataSet.load(tmp_path)
    assert dataset[-1]["text"] == "a" * 1000 and pa.total_allocated_bytes() - before < 10_000


def test_saving_over_the_folder_that_was_loaded(bundle, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    bundle.save(tmp_path)
    loaded = DataBundle.load(tmp_path).apply_field(str.upper, "text", "text", lazy=True).save(tmp_path)
    assert loaded["../train"]["text"] == DataBundle.load(tmp_path)["../train"]["text"] == ["A", "B"]
    assert sorted(path.name[:4] for path in tmp_path.iterdir()) == ["bund", "data", "note"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda bundle: bundle["../train"].add_field("odd", [1, [object()]]), "'odd'.* type object"),
        (lambda bundle: bundle.set_pad("ids", pad_fn=list), "pad_fn"),
        (lambda bundle: bundle.apply_field(int, "text", "n", lazy=True), "invalid literal"),
    ],
)
def test_a_failed_save_leaves_what_was_there(bundle, tmp_path, spoil, message):
    bundle.save(tmp_path / "old")
    before = files(tmp_path)
    spoil(bundle)
    for name in ("old", "new"):
        with pytest.raises(ValueError, match=message):
            bundle.save(tmp_path / name)
    assert files(tmp_path) == before and not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("change", "message"), [({"version": 2}, "Upgrade"), ({"data": ".."}, "damaged"), ({"format": "x"}, "not write")]
)
def test_a_newer_or_foreign_index_is_neither_read_nor_replaced(bundle, tmp_path, change, message):
    bundle.save(tmp_path / "saved")
    index = tmp_path / "saved" / "bundle.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    before = files(tmp_path)
    for call in (DataBundle.load, bundle.save):
        with pytest.raises(InputError, match=message):
            call(tmp_path / "saved")
    assert files(tmp_path) == before


@pytest.mark.parametrize("kept", [0, 0.5, 0.9])
def test_a_cut_file_is_reported(bundle, tmp_path, kept):
    bundle.save(tmp_path)
    (path,) = tmp_path.rglob("*.arrow")
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match="damaged"):
        DataBundle.load(tmp_path)


def test_nothing_saved(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"bundle\.json"):
        DataBundle.load(tmp_path)
