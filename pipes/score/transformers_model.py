"""A Hugging Face sequence classifier, from safetensors and with none of its repository's code."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from databundle.base.errors import InputError, UnavailableError, UsageError, require
from databundle.pipes.score.classifier import Classifier

_SUFFIXES = (".json", ".safetensors", ".txt", ".model", ".codes")
_USUAL_TOKENS = 512
_MOST_TOKENS = 8192
_MOST_BYTES_PER_TOKEN = 64


class TransformersModel(Classifier):
    def __init__(self, path: Path) -> None:
        torch = require("torch", "torch")
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        options = {"local_files_only": True, "trust_remote_code": False}
        try:
            _check_folder(path)
            with _one_thread(), _quiet():
                self._tokenizer = AutoTokenizer.from_pretrained(path, truncation_side="right", **options)
                self._model, loading = AutoModelForSequenceClassification.from_pretrained(
                    path, use_safetensors=True, dtype=torch.float32, output_loading_info=True, **options
                )
        except InputError:
            raise
        except Exception as error:  # Each library that reads one of the files has errors of its own.
            raise InputError(f"The model in {path} cannot be loaded ({_cause(error)}). Check its files.") from None
        # transformers makes up what is missing, and the scores would be noise.
        if missing := sorted(loading["missing_keys"]):
            raise InputError(f"The model in {path} has no weights for {missing[0]}. Give a trained classifier.")
        if not self._tokenizer.get_vocab().keys() - set(self._tokenizer.all_special_tokens):
            raise InputError(f"The model in {path} has no tokenizer. Save its tokenizer in the same folder.")
        config, stated = self._model.config, self._tokenizer.model_max_length
        positions = max(getattr(config, "max_position_embeddings", 0), 0) or _MOST_TOKENS
        self._most_tokens = min(stated if stated <= positions else _USUAL_TOKENS, positions, _MOST_TOKENS)
        self.most_bytes = self._most_tokens * _MOST_BYTES_PER_TOKEN
        self.labels = [str(config.id2label[number]) for number in range(config.num_labels)]

    @staticmethod
    def files(path: Path) -> list[Path]:
        return sorted(file for file in path.iterdir() if file.suffix in _SUFFIXES and file.is_file())

    def scores(self, texts: Iterable[str], label: str) -> list[float]:
        import torch

        with _one_thread(), torch.inference_mode():
            return [self._score(text, self.labels.index(label)) for text in texts]

    def _score(self, text: str, label: int) -> float:
        # One at a time: padding, and the shape of a batch, would change the last digits.
        inputs = self._tokenizer(text, truncation=True, max_length=self._most_tokens, return_tensors="pt")
        if not inputs["input_ids"].numel():
            return float("nan")
        logits, problem = self._model(**inputs).logits[0], self._model.config.problem_type
        if problem == "multi_label_classification":
            return float(logits[label].sigmoid())
        return float((logits if len(logits) == 1 or problem == "regression" else logits.softmax(0))[label])


def download(name: str) -> Path:
    """The folder of `name` or `name@revision` on the Hub. Neither code nor pickles are fetched."""
    require("torch", "torch")
    from huggingface_hub import errors, snapshot_download

    repository, _, revision = name.partition("@")
    wanted = [f"*{suffix}" for suffix in _SUFFIXES]
    try:
        return Path(
            snapshot_download(repository, revision=revision or None, allow_patterns=wanted, ignore_patterns="*/*")
        )
    except Exception as error:  # The client lets the errors of its HTTP library through.
        wrong = isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
        raise (UsageError if wrong else UnavailableError)(
            f"The model {name!r} is no file or folder, and could not be fetched from the Hugging Face Hub "
            f"({_cause(error)}). Check the name and the connection; for a gated or private model, run: hf auth login"
        ) from None


def _check_folder(path: Path) -> None:
    if not (path / "config.json").is_file():
        raise InputError(f"{path} has no config.json. For a fastText model, give the path of its .bin or .ftz file.")
    config = json.loads((path / "config.json").read_bytes())
    if "AutoModelForSequenceClassification" in config.get("auto_map", {}):
        raise InputError(f"The model in {path} needs code of its own, which is never run. Give another model.")
    kinds = config.get("architectures") or []
    if kinds and not any(kind.endswith("ForSequenceClassification") for kind in kinds):
        raise InputError(f"The model in {path} is a {kinds[0]}. Give one that is trained for sequence classification.")
    # Each of these can send transformers to another file, which may be a pickle.
    named = {config.get("transformers_weights")} - {None}
    for index in path.glob("*.safetensors.index.json"):
        named |= set(json.loads(index.read_bytes())["weight_map"].values())
    safe = {file.name for file in path.glob("*.safetensors")}
    if not safe or named - safe or (path / "adapter_config.json").exists():
        raise InputError(
            f"{path} does not hold a whole model as safetensors, and other weights can run code when they are read. "
            "If you trust the model, load it with transformers and write it to a new folder with save_pretrained."
        )


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """Sums differ with the number of threads, and a forked worker would wait forever for its parent's."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    from transformers.utils import logging

    with contextlib.ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield
