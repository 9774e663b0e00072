import pickle
import subprocess
import sys

import pytest

from databundle import DataBundle, DataSet
from databundle.recipe.recipe import recipe_of

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(("context", "workers"), [("fork", 2), ("spawn", 1)])
def test_a_lazy_dataset_in_a_data_loader(context, workers):
    dataset = DataSet({"n": range(6)}).apply_field(lambda n: [7] * (n % 3), "n", "ids", lazy=True)
    dataset.set_pad("ids", -1, backend="torch")
    loader = torch.utils.data.DataLoader(
        dataset, 3, num_workers=workers, collate_fn=dataset.collator, multiprocessing_context=context
    )
    batches = list(loader)
    assert [batch["n"].tolist() for batch in batches] == [[0, 1, 2], [3, 4, 5]]
    assert torch.equal(batches[1]["ids"], torch.tensor([[-1, -1], [7, -1], [7, 7]]))


def test_tensors_are_saved_without_pickle(tmp_path):
    DataSet({"x": [torch.eye(2, dtype=torch.float16)]}).save(tmp_path)
    (cell,) = DataBundle.load(tmp_path)["train"]["x"]
    assert cell.dtype == torch.float16 and cell.tolist() == [[1, 0], [0, 1]]


def test_a_lazy_stage_runs_in_a_process_that_is_no_fork():
    cloudpickle = pytest.importorskip("cloudpickle")
    dataset = DataSet({"n": [1, 2]}).apply_field(lambda n: slice(n), "n", "objects", lazy=True)
    code = (
        "import pickle, sys, databundle as d; pickle.dump(d.DataSet(pickle.load(sys.stdin.buffer)), sys.stdout.buffer)"
    )
    sent = cloudpickle.dumps(recipe_of(dataset))
    reply = subprocess.run([sys.executable, "-c", code], input=sent, capture_output=True, check=True).stdout
    assert pickle.loads(reply)["objects"] == [slice(1), slice(2)]
