import pytest

from databundle.arrays.cells import to_cells
from databundle.loaders import load
from databundle.recipe import reading
from databundle.recipe.recipe import recipe_of


class Reading:
    """All that one split gives."""

    def __init__(self, paths, split="train", **options):
        self.recipe = recipe_of(load(paths, **options)[split])
        self.batches = list(reading.batches(self.recipe))
        self.bad = [record for batch in self.batches for record in batch.bad]
        self.reasons = [(record.line, record.reason) for record in self.bad]

    def __getitem__(self, name):
        return [cell for batch in self.batches for cell in to_cells(batch[name])]

    @property
    def texts(self):
        return self["text"]

    @property
    def lines(self):
        return [batch.place(row)[1] for batch in self.batches for row in range(len(batch))]


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("databundle.loaders.web.PAUSES", (0, 0, 0, 0))


@pytest.fixture(scope="session")
def read():
    return Reading


@pytest.fixture
def write(tmp_path):
    def write(name, data):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return path

    return write


@pytest.fixture(params=[None, "7"], ids=["one batch", "many batches"])
def any_batches(request, monkeypatch):
    if request.param:
        monkeypatch.setenv("DATABUNDLE_BATCH_BYTES", request.param)
