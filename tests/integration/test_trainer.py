"""Our samples in the Hugging Face Trainer, and our sampler in torch's DataLoader."""

import re
import shlex
import shutil
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import pytest

from databundle import ResumableSampler, TokenSamples, TokenWindows

torch = pytest.importorskip("torch")
pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("ignore")

import transformers  # noqa: E402

ROOT = Path(__file__).parents[2]
TEXTS = [chr(97 + n % 26) * (1 + n * 7 % 13) for n in range(40)] + ["long " * 20]


def tiny_llama(attention="sdpa"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=258, initializer_range=0.2, attn_implementation=attention, **sizes)
    return transformers.LlamaForCausalLM(config)


@pytest.fixture
def make(cli, corpus):
    def run(flags=""):
        assert cli("preprocess", "--input", corpus(TEXTS)[0], "--tokenizer", "byte", *flags.split()).status == 0
        return "corpus"

    return run


def largest_leak(model, batch, logits):
    """How far any document's logits are from those that it has alone."""
    leaks = []
    for ids, positions, row in zip(batch["input_ids"], batch["position_ids"], logits, strict=True):
        for start, stop in pairwise([*np.flatnonzero(positions == 0), len(ids)]):
            leaks.append((model(ids[None, start:stop]).logits[0] - row[start:stop]).abs().max().item())
    assert len(leaks) > len(logits)
    return max(leaks)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("flags", ["--pack best-fit --seq-length 32", ""], ids=["packed", "unpacked"])
@torch.no_grad()
def test_each_document_has_the_logits_that_it_has_alone(make, flags, attention):
    samples, model = TokenSamples(make(flags), 32), tiny_llama(attention).eval()
    batch = samples.collate(samples)
    assert largest_leak(model, batch, model(**batch).logits) < 1e-4
    assert largest_leak(model, batch, model(**batch, attention_mask=torch.ones_like(batch["labels"])).logits) > 0.1


@pytest.mark.parametrize("own_collator", [False, True])
def test_the_trainer_learns_with_the_documents_apart(make, own_collator):
    samples, model = TokenSamples(make("--pack best-fit --seq-length 32")), tiny_llama()
    arguments = transformers.TrainingArguments(
        "trained", max_steps=20, learning_rate=0.02, logging_steps=5, save_strategy="no", report_to=[], use_cpu=True
    )
    collator = samples.collate if own_collator else None
    trainer = transformers.Trainer(model, arguments, train_dataset=samples, data_collator=collator)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.7 * losses[0]
    logits = torch.tensor(trainer.predict(samples).predictions)
    assert largest_leak(model, samples.collate(samples), logits) < 1e-4


def test_loaders_stop_on_2_ranks_and_resume_on_4(make):
    windows = TokenWindows(make("--shard-size 100"), 3)

    def train(world_size, workers, steps, start):
        samplers = [ResumableSampler(windows, rank=n, world_size=world_size, start=start) for n in range(world_size)]
        loaders = [torch.utils.data.DataLoader(windows, 4, sampler=each, num_workers=workers) for each in samplers]
        taken = [torch.stack(batches, 1).flatten(0, 1) for batches in islice(zip(*loaders, strict=True), steps)]
        return torch.cat(taken).tolist(), samplers[0]

    before, sampler = train(2, 2, 3, 0)
    after, resumed = train(4, 0, None, sampler.state(len(before)))
    whole = [windows[index].tolist() for index in ResumableSampler(windows)]
    assert len(before) == 24 and resumed.left_over == len(windows) % 4
    assert before + after == whole[: len(whole) - resumed.left_over]


def test_the_examples_that_need_torch(cli, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    page, namespace = (ROOT / "docs/training-loop.md").read_text(), {}
    for language, code in re.findall(r"^```(py|python|bash)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        if language == "bash":
            assert {cli(*shlex.split(line)[1:]).status for line in code.replace("\\\n", " ").splitlines()} == {0}
        else:
            exec(code, namespace)
    assert namespace["trainer"].state.global_step == 2
