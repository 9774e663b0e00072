"""Score with real transformers classifiers, which are tiny and built here."""

import json
import pickle

import pyarrow as pa
import pytest

from databundle import DataBundle, DataSet
from databundle.arrays.batch import Batch
from databundle.base.errors import InputError, UsageError
from databundle.loaders import load
from databundle.pipes.score.pipe import Score

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "token", "shard", "of", "the"]
TEXTS = ["the token", "shard of the token of the shard", "of " * 5000]


def build(folder, labels=("poor", "good"), **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    options |= {"max_position_embeddings": 32, "initializer_range": 0.5, "id2label": dict(enumerate(labels))}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=9, **sizes, **options))
    tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)})
    model.eval().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def scores(pipe, texts):
    return list(pipe.process(DataBundle(datasets={"train": DataSet({"text": texts})}))["train"]["q"])


@pytest.mark.parametrize(
    ("labels", "problem", "suffix", "expected"),
    [
        (["only"], None, "", lambda logits: logits[:, 0]),
        (["poor", "good"], None, ":good", lambda logits: logits.softmax(1)[:, 1]),
        (["a", "b"], "multi_label_classification", ":a", lambda logits: logits.sigmoid()[:, 0]),
        (["a", "b"], "regression", ":b", lambda logits: logits[:, 1]),
    ],
)
def test_scores_are_the_models_own(tmp_path, labels, problem, suffix, expected):
    model, tokenizer = build(tmp_path, labels, problem_type=problem)
    logits = model(**tokenizer(TEXTS, padding=True, truncation=True, max_length=32, return_tensors="pt")).logits
    threads = torch.get_num_threads()
    found = scores(Score("q", f"{tmp_path}{suffix}"), [*TEXTS, ""])
    assert found == pytest.approx([*expected(logits).tolist(), None], abs=1e-4)
    assert torch.get_num_threads() == threads


def test_scores_do_not_depend_on_batches_or_workers(tmp_path, corpus, small_batches):
    build(tmp_path / "model")
    torch.ones(1 << 20).sum()  # It starts the threads that a forked worker lacks.
    pipe, (path, texts) = Score("q", f"{tmp_path}/model:good"), corpus(40)
    sent = pickle.loads(pickle.dumps(pipe))
    alone = [sent(Batch(pa.record_batch({"text": [text]})))["q"][0].as_py() for text in texts]
    for pipe.num_proc in (1, 2):
        assert list(pipe.process(load(path))["train"]["q"]) == alone


def test_the_label_must_be_named_and_every_file_is_in_the_hash(tmp_path):
    build(tmp_path)
    with pytest.raises(UsageError, match=r"several labels. Name one of 'poor', 'good'"):
        Score("q", tmp_path)
    arguments = Score("q", f"{tmp_path}:good").describe()["arguments"]
    for file in tmp_path.iterdir():
        before = file.read_bytes()
        file.write_bytes(before + b" ")
        with pytest.raises(InputError, match="has changed"):
            Score(**arguments)
        file.write_bytes(before)


def configure(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def pickled_weights(folder, model):
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


def no_head(folder, model):
    model.bert.save_pretrained(folder)
    configure(folder, architectures=None)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (pickled_weights, "as safetensors"),
        (lambda folder, _: configure(folder, transformers_weights="adapter_model.bin"), "as safetensors"),
        (lambda folder, _: configure(folder, auto_map={"AutoModelForSequenceClassification": "a.B"}), "never run"),
        (lambda folder, model: model.bert.save_pretrained(folder), "is a BertModel"),
        (no_head, "no weights for classifier"),
        (lambda folder, _: [file.unlink() for file in folder.glob("tokenizer*")], "no tokenizer"),
        (lambda folder, _: (folder / "model.safetensors").write_bytes(b"cut"), "cannot be loaded"),
    ],
)
def test_a_model_that_is_unsafe_or_not_whole_is_refused(tmp_path, spoil, message):
    spoil(tmp_path, build(tmp_path)[0])
    with pytest.raises(InputError, match=message):
        Score("q", f"{tmp_path}:good")
