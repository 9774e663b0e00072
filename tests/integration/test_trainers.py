"""Our files in the trainers' own readers, and theirs in ours."""

import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from databundle import IndexedDataset, TokenWindows, verify

torch = pytest.importorskip("torch")
pytest.importorskip("megatron.core")
pytestmark = pytest.mark.filterwarnings("ignore")

from megatron.core.datasets import indexed_dataset as megatron  # noqa: E402
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder  # noqa: E402
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig  # noqa: E402
from megatron.core.datasets.utils import get_blend_from_list  # noqa: E402

EOD, PAD, LENGTH = 256, 257, 64


@pytest.mark.parametrize(("tokenizer", "eod", "dtype"), [("ids:1000", 999, np.uint16), ("ids:70000", 69999, np.int32)])
def test_megatron_reads_our_pair_and_writes_the_same_bytes(cli, corpus, pairs_in, tokenizer, eod, dtype):
    cli(
        "preprocess",
        "--input",
        corpus(["1 2 3", ["4", "5 6"]])[0],
        "--tokenizer",
        tokenizer,
        "--output-prefix",
        "ours/a",
    )
    dataset = megatron.IndexedDataset("ours/a_text_document")
    assert [dataset[n].tolist() for n in range(len(dataset))] == [[1, 2, 3, eod], [4], [5, 6, eod]]
    assert (dataset.document_indices.tolist(), dataset[0].dtype) == ([0, 1, 3], dtype)

    builder = megatron.IndexedDatasetBuilder("a_text_document.bin", dtype)
    builder.add_document(torch.tensor([1, 2, 3, eod]), [4])
    builder.add_document(torch.tensor([4, 5, 6, eod]), [1, 3])
    builder.finalize("a_text_document.idx")
    assert pairs_in(".") == pairs_in("ours")
    assert "EOD at each document's end" in verify("a", tokenizer=tokenizer).passed


def test_verify_accepts_datatroves_pair(tmp_path):
    writer = pytest.importorskip("datatrove.pipeline.tokens.megatron_tokenizer")
    file = writer.MegatronTokenizedFile(str(tmp_path), "theirs", token_size=2)
    file.write([1, 2, EOD])
    file.write([3, EOD])
    file.close()
    assert "EOD at each document's end" in verify(tmp_path / "theirs", tokenizer="byte").passed
    assert [ids.tolist() for ids in IndexedDataset(tmp_path / "theirs")] == [[1, 2, EOD], [3, EOD]]


@pytest.fixture(scope="module", autouse=True)
def one_rank():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def build_from(settings, tmp_path):
    blends = json.loads(Path(settings).read_text())
    config = GPTDatasetConfig(
        random_seed=1,
        sequence_length=LENGTH,
        blend_per_split=[get_blend_from_list(blends[role]) for role in ("train", "valid", "test")],
        path_to_cache=str(tmp_path / "cache"),
        tokenizer=SimpleNamespace(eod=EOD, eos=EOD, pad=PAD, vocab_size=258, unique_identifiers={"name": "byte"}),
        reset_position_ids=True,  # Otherwise 0.16 keeps the padding of its first sample in a cached loss mask.
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    return blends, BlendedMegatronDatasetBuilder(GPTDataset, [200, 20, 20], lambda: True, config).build()


def test_megatron_samples_begin_at_our_rows_and_mask_our_padding(cli, corpus, tmp_path):
    texts = [f"{n} " + "word " * (n % 11) for n in range(600)] + ["long " * 40]
    flags = f"--tokenizer byte --split 6,2,2 --shuffle --pack best-fit --seq-length {LENGTH} --shard-size 2k"
    assert cli("preprocess", "--input", corpus(texts)[0], *flags.split()).status == 0
    blends, datasets = build_from("corpus.meta/megatron_data_args.json", tmp_path)
    masked = 0
    for role, dataset in zip(("train", "valid", "test"), datasets, strict=True):
        rows = [row for path in blends[role][1::2] for row in IndexedDataset(path)]
        by_tokens = {np.where(row == PAD, 0, row).astype(np.int64).tobytes(): row for row in rows}
        for number in range(len(dataset)):
            sample = dataset[number]
            row = by_tokens[sample["tokens"].numpy().tobytes()]
            assert sample["loss_mask"][:-1].tolist() == (row[1:] != PAD).tolist()
            masked += int((row == PAD).sum())
    assert masked > 0


def test_megatron_draws_from_a_blend_by_our_weights(cli, corpus, tmp_path):
    for letter, count in (("a", 100), ("b", 400)):
        path = corpus([letter * (20 + n % 50) for n in range(count)], f"{letter}.jsonl")[0]
        cli("preprocess", "--input", path, "--tokenizer", "byte", "--split", "2,1,1", "--shard-size", "3k")
    assert cli("blend", 3, "a", 1, "b").status == 0
    train = build_from("blend.meta/megatron_data_args.json", tmp_path)[1][0]
    seen = [set(train[number]["tokens"].tolist()) - {EOD} for number in range(200)]
    assert (seen.count({97}), seen.count({98})) == pytest.approx((150, 50), abs=3)


def test_windows_in_a_distributed_loader_with_workers(cli, corpus):
    cli("preprocess", "--input", corpus(100)[0], "--tokenizer", "byte", "--shard-size", "2k")
    windows, seen = TokenWindows("corpus", 16), []
    for rank in range(2):
        sampler = torch.utils.data.DistributedSampler(windows, 2, rank)
        for batch in torch.utils.data.DataLoader(windows, 8, sampler=sampler, num_workers=2):
            assert (batch.dtype, batch.shape[1]) == (torch.int64, 17)
            seen += map(tuple, batch.tolist())
    assert set(seen) == {tuple(window.tolist()) for window in windows}


def test_the_tiny_gpt_learns():
    example = Path(__file__).parents[2] / "examples/train_tiny_gpt.py"
    printed = subprocess.run([sys.executable, example, "--steps", "60"], capture_output=True, text=True, check=True)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed.stdout)]
    assert losses[-1] < 0.65 * losses[0]
