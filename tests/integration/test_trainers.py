"""Our files in the trainers' own readers, and theirs in ours."""

import argparse
import json
import re
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from databundle import IndexedDataset, TokenWindows, verify

torch = pytest.importorskip("torch")
pytest.importorskip("megatron.core")
pytestmark = pytest.mark.filterwarnings("ignore")

from megatron.core.datasets import helpers  # noqa: E402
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


def build_as_printed(summary, samples, tmp_path):
    """The datasets of a job that is given the printed arguments, with Megatron-LM's defaults for the others."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--data-path", nargs="*")
    parser.add_argument("--per-split-data-args-path", type=Path)
    parser.add_argument("--split")
    parser.add_argument("--eval-iters", type=int, default=100)
    parser.add_argument("--reset-position-ids", action="store_true")
    args = parser.parse_args(shlex.split(re.search(r"^(?:Train with|Megatron-LM) +(.*)", summary, re.M)[1]))
    if args.data_path:
        assert args.split, "The default split holds data out, and hangs on a small pair."
        data = {"blend": get_blend_from_list(args.data_path), "split": args.split}
    else:
        lists = json.loads(args.per_split_data_args_path.read_text())
        data = {"blend_per_split": [get_blend_from_list(lists[role]) for role in ("train", "valid", "test")]}
    config = GPTDatasetConfig(
        random_seed=1,
        sequence_length=LENGTH,
        path_to_cache=str(tmp_path / "cache"),
        tokenizer=SimpleNamespace(eod=EOD, eos=EOD, pad=PAD, vocab_size=258, unique_identifiers={"name": "byte"}),
        reset_position_ids=args.reset_position_ids,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
        **data,
    )
    sizes = [samples, args.eval_iters, args.eval_iters]
    train, valid, _ = BlendedMegatronDatasetBuilder(GPTDataset, sizes, lambda: True, config).build()
    assert valid is not None or not args.eval_iters, "The job would fail at its first evaluation."
    return [train[number] for number in range(len(train))]


@pytest.mark.parametrize(
    ("documents", "flags"),
    [
        (50, ""),
        (1200, ""),
        (50, "--shard-size 1k"),
        (50, "--shard-size 300"),
        (50, "--split 3,1,0"),
        (50, "--split 3,0,1 --shard-size 300"),
        (50, f"--pack best-fit --seq-length {LENGTH}"),
        (50, f"--max-length {LENGTH} --pad"),
        (50, "--shard-size 1k blend"),
    ],
)
def test_the_printed_arguments_make_megatron_train_on_every_token(cli, corpus, tmp_path, documents, flags):
    # Every id but the EOD and the padding occurs once, so that each token can be told from all the others.
    ids = iter(range(PAD + 1, 60000))
    rows = [[*(next(ids) for _ in range(20 + n % 40)), EOD] for n in range(documents)]
    builder = megatron.IndexedDatasetBuilder("numbered_text_document.bin", np.uint16)
    for row in rows:
        builder.add_document(torch.tensor(row), [len(row)])
    builder.finalize("numbered_text_document.idx")
    padding = ["--pad-token", PAD] * ("--pa" in flags)
    command = ["--input", "numbered_text_document.bin", "--tokenizer", "ids:60000", "--output-prefix", "my run/a"]
    outcome = cli("preprocess", *command, *flags.removesuffix("blend").split(), *padding)
    assert outcome.status == 0, outcome.err
    summary = cli("blend", "my run/a").out if "blend" in flags else outcome.out

    pairs = [path for path in Path("my run").glob("*.bin") if not re.search("_(valid|test)_", path.name)]
    written = np.concatenate([np.fromfile(path, np.uint16) for path in pairs])
    # A second epoch, as the first ends in part of a sample.
    samples = build_as_printed(summary, 2 * (len(written) // LENGTH + len(pairs)), tmp_path)
    learned = Counter(n for sample in samples for n in sample["labels"][sample["loss_mask"] > 0].tolist())
    opening = {int(sample["tokens"][0]) for sample in samples}  # A dataset's very first token is no label.
    assert set(written.tolist()) - {PAD} <= learned.keys() | opening
    assert len(learned) >= len(set(written.tolist()) - {PAD}) - len(pairs)
    assert not learned.keys() & {0, PAD}  # Megatron turns padding into 0.


def test_the_unweighted_validation_list_serves_full_validation(cli, corpus, tmp_path):
    cli("preprocess", "--input", corpus(100)[0], "--tokenizer", "byte", "--split", "1,1,0", "--shard-size", "1k")
    lists = json.loads(Path("corpus.meta/megatron_data_args_full_validation.json").read_text())
    config = GPTDatasetConfig(
        random_seed=1,
        sequence_length=LENGTH,
        blend_per_split=[get_blend_from_list(lists[role]) for role in ("train", "valid", "test")],
        path_to_cache=str(tmp_path / "cache"),
        tokenizer=SimpleNamespace(eod=EOD, eos=EOD, pad=PAD, vocab_size=258, unique_identifiers={"name": "byte"}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        full_validation=True,
    )
    valid = BlendedMegatronDatasetBuilder(GPTDataset, [20, None, 0], lambda: True, config).build()[1]
    shards = [IndexedDataset(path).num_tokens for path in Path().glob("corpus_valid_*.bin")]
    assert len(shards) > 1 and len(valid) == sum((tokens - 1) // LENGTH for tokens in shards)


@pytest.mark.parametrize("weights", [(0.7, 0.2, 0.1), (1, 1, 1), (3.14159, 0.01, 2.71828)])
def test_weighted_windows_come_in_megatrons_order(cli, corpus, weights):
    for letter in "abc":
        cli("preprocess", "--input", corpus([letter * 40], f"{letter}.jsonl")[0], "--tokenizer", "byte")
    windows = TokenWindows(dict(zip("abc", weights, strict=True)), 4, seed=None)
    sources, samples = np.zeros(len(windows), np.int16), np.zeros(len(windows), np.int64)
    helpers.build_blending_indices(sources, samples, np.array(weights) / np.sum(weights), 3, len(windows), False)
    assert [window[0] - 97 for window in windows] == sources.tolist()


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


@pytest.mark.slow
def test_the_tiny_gpt_learns():
    example = Path(__file__).parents[2] / "examples/train_tiny_gpt.py"
    printed = subprocess.run([sys.executable, example, "--steps", "60"], capture_output=True, text=True, check=True)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed.stdout)]
    assert losses[-1] < 0.65 * losses[0]
