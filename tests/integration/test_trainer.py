"""Our samples in the Hugging Face Trainer, our conversations in TRL's, and our sampler in torch's DataLoader."""

import ast
import json
import re
import shlex
import shutil
from functools import partial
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


CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{% if m.role == 'assistant' %}{% generation %}{{ m.content }}."
    "{% endgeneration %}{% else %}{{ m.content }} {% endif %}{% endfor %}"
)


@pytest.mark.parametrize("flags", ["--pack best-fit --seq-length 1100", ""], ids=["packed", "unpacked"])
def test_trl_trains_on_conversations_with_our_labels(cli, flags, tmp_path):
    import datasets
    import tokenizers
    import trl

    # One is longer than the 1,024 tokens at which TRL cuts by default.
    turns = [("q" * 1030, "yes"), *((f"{n} " + "why " * 8 * n, "so " * n) for n in range(1, 12))]
    records = ({"instruction": question, "output": answer} for question, answer in turns)
    Path("chats.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    Path("chat.jinja").write_text(CHAT_TEMPLATE)
    command = "preprocess --input chats.jsonl --tokenizer byte --chat --chat-template chat.jinja"
    summary = cli(*command.split(), "--output-format", "parquet", *flags.split()).out
    files = ast.literal_eval(re.search(r"data_files=(\{.*\})", summary)[1])
    rows = datasets.load_dataset("parquet", data_files=files, cache_dir=str(tmp_path / "cache"))["train"]
    configure = partial(
        trl.SFTConfig, "trained", per_device_train_batch_size=1 if flags else 4, num_train_epochs=1, use_cpu=True
    )
    quiet = {"save_strategy": "no", "report_to": [], "bf16": False, "gradient_checkpointing": False}
    settings = eval(re.search(r"SFTConfig\(.*?\)", summary)[0], {"SFTConfig": partial(configure, **quiet)})
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(258)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="256", pad_token="257")
    seen = []

    class Watched(trl.SFTTrainer):
        def compute_loss(self, model, inputs, *args, **options):
            for row, (ids, labels) in enumerate(zip(inputs["input_ids"], inputs["labels"], strict=True)):
                assert (labels[ids == 257] == -100).all()
                starts = np.flatnonzero(inputs["position_ids"][row] == 0) if flags else [0]
                for start, stop in pairwise([*starts, int((ids != 257).sum())]):
                    seen.append((ids[start:stop].tolist(), labels[start:stop].tolist()))
            return super().compute_loss(model, inputs, *args, **options)

    result = Watched(tiny_llama(), settings, train_dataset=rows, processing_class=tokenizer).train()
    assert result.global_step >= 3 and 0 < result.training_loss < 20
    pieces = [(list(f"u:{question} a:".encode()), list(f"{answer}.".encode())) for question, answer in turns]
    assert sorted(seen) == sorted((prompt + answer, [-100] * len(prompt) + answer) for prompt, answer in pieces)
