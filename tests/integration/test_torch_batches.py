import numpy as np
import pytest

from databundle import Collator, DataBundle, DataSet
from databundle.base.errors import InputError
from databundle.pipes import IndexWords, get_token_penalty_once

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(
    ("cells", "settings", "expected", "dtype"),
    [
        ([[1], []], {}, [[1], [0]], torch.int64),
        ([[0.5], []], {}, [[0.5], [0]], torch.float32),
        ([True, False], {}, [True, False], torch.bool),
        ([np.array([7], "u2"), []], {}, [[7], [0]], torch.int64),
        ([[1], []], {"dtype": torch.bfloat16}, [[1], [0]], torch.bfloat16),
        ([[1], []], {"dtype": float}, [[1], [0]], torch.float32),
        ([torch.ones(1).double(), torch.ones(0).double()], {}, [[1], [0]], torch.float64),
        ([torch.ones(1).bfloat16(), []], {"pad_val": -1}, [[1], [-1]], torch.bfloat16),
        ([torch.ones(1).byte(), []], {"pad_val": -100}, [[1], [-100]], torch.int64),
        ([torch.tensor(1), torch.tensor(2)], {"dtype": torch.int32}, [1, 2], torch.int32),
    ],
)
def test_values_and_types(cells, settings, expected, dtype):
    batch = Collator("torch").set_pad("x", **settings)([{"x": cell} for cell in cells])["x"]
    assert (batch.tolist(), batch.dtype) == (expected, dtype)


def test_tensors_keep_their_gradients_or_become_arrays():
    cells = [torch.ones(2, requires_grad=True), torch.ones(1)]
    Collator("torch")(cells).sum().backward()
    assert cells[0].grad.tolist() == [1, 1]
    np.testing.assert_array_equal(Collator("numpy")(cells), np.array([[1, 1], [1, 0]], np.float32), strict=True)


def test_a_data_loader_with_workers():
    dataset = DataSet({"text": ["a b c", "b", "c c", "a"]})
    bundle = IndexWords("text", "ids", split=True).process(DataBundle(datasets={"train": dataset}))
    batches = list(torch.utils.data.DataLoader(dataset, batch_size=2, num_workers=2, collate_fn=dataset.collator))
    assert [batch["ids"].tolist() for batch in batches] == [[[3, 4, 2], [4, 0, 0]], [[2, 2], [3, 0]]]
    assert bundle.vocabs["ids"].to_word(batches[0]["ids"][0, 0]) == "a"


def test_packed_rows():
    batch = Collator("torch")([{"input_ids": [5] * 4, "document_lengths": lengths} for lengths in ([1, 2], [4])])
    assert batch["position_ids"].tolist() == [[0, 0, 1, 0], [0, 1, 2, 3]]
    assert (batch["cu_seqlens"].tolist(), batch["cu_seqlens"].dtype) == ([0, 1, 3, 4, 8], torch.int32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_penalty_equals_gather_and_scatter(dtype):
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(10000, (8, 1000), generator=generator)
    logits, scores = torch.randn(8, 10000, generator=generator).to(dtype), torch.full((8, 1), 1.2, dtype=dtype)
    seen = logits.gather(1, ids).float()
    expected = logits.scatter(1, ids, torch.where(seen < 0, seen * scores.float(), seen / scores.float()).to(dtype))
    padded = torch.cat([torch.full((8, 3), -1), ids], 1)
    result = get_token_penalty_once(padded, logits, scores)
    assert result.dtype == dtype and torch.equal(result, expected) and not torch.equal(result, logits)
    with pytest.raises(InputError, match="the id 10000"):
        get_token_penalty_once(torch.full((8, 1), 10000), logits, scores)
