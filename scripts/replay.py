"""Rebuilds the bundle that a manifest describes, by loading its input and applying its pipes again."""

import inspect
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from databundle import pipes
from databundle.base.errors import InputError, UsageError
from databundle.loaders import load
from databundle.pipes.deal import Deal
from databundle.pipes.index_words import fingerprint_of
from databundle.pipes.split import SPLIT_NAMES
from databundle.recipe.recipe import Recipe, recipe_of
from databundle.store.manifest import Reading, damaged
from databundle.tables.bundle import DataBundle
from databundle.tables.dataset import DataSet
from databundle.tokenizers import TokenVocabulary
from databundle.tokenizers.chat_templates import ChatTemplates
from databundle.tools.stored_run import StoredRun

_PIPES: dict[str, Any] = {name: getattr(pipes, name) for name in pipes.__all__} | {"Deal": Deal}
_METHODS = ("copy_field", "rename_field", "delete_field", "add_seq_len", "set_per_token")
_ONLY_PYTHON = "Only Python can rebuild this run's input: call databundle.verify(prefix, source=bundle)."


@dataclass(eq=False)
class _Path:
    """A dataset on its way, and the steps that remain for each of the splits that come from it."""

    recipe: Recipe
    vocabs: dict[str, Any]
    remaining: list[Sequence[Mapping[str, Any]]]


def replay(stored: StoredRun) -> DataBundle:
    if not stored.manifest:
        return DataBundle()
    try:
        paths = [_loaded(reading) for reading in stored.manifest["run"]["readings"]]
        recipes = _Replayer(stored).finish(paths)
    except (KeyError, TypeError, AttributeError) as error:  # Only `load` and the pipes know their arguments.
        raise damaged(stored.places, f"run.readings cannot be rebuilt ({error!r})") from error
    return DataBundle(datasets={str(number): DataSet(recipe) for number, recipe in enumerate(recipes)})


def _loaded(reading: Reading) -> _Path:
    # Without `steps`, the Moves decide only where a document goes, and not its ids.
    plain = [step for step in reading["pipes"] if step["pipe"] != "Split"]
    histories = list(reading["steps"].values()) if "steps" in reading else [plain]
    known = {*_PIPES, "Side", *(f"DataBundle.{method}" for method in _METHODS)}
    if reading["load"] is None or any(step["pipe"] not in known for history in histories for step in history):
        raise UsageError(_ONLY_PYTHON)
    bundle = load(**reading["load"], on_error="skip", max_errors=2**62)
    recipes = {name: recipe_of(dataset) for name, dataset in bundle.datasets.items()}

    def likeness(name: str) -> tuple[int, bool]:
        return sum(file.name in reading["inputs"] for file in recipes[name].origin.files), name in reading["splits"]

    return _Path(recipes[max(recipes, key=likeness)], bundle.vocabs, list(histories))


class _Replayer:
    def __init__(self, stored: StoredRun) -> None:
        assert stored.manifest
        keys = stored.manifest["run"]["keys"]
        self._vocabularies = {key["field"]: stored.vocabulary(name) for name, key in keys.items()}

    def finish(self, paths: list[_Path]) -> list[Recipe]:
        finished: list[Recipe] = []
        waiting: dict[str, dict[int, list[_Path]]] = {}  # For the other inputs of a Scan, by their order in it.
        while paths or waiting:
            if not paths:
                paths = self._scanned(waiting.pop(max(waiting, key=lambda step: _is_complete(waiting[step]))))
            path, ahead = paths.pop(), dict[str, list[Sequence[Mapping[str, Any]]]]()
            finished += [path.recipe] * any(not steps for steps in path.remaining)
            for steps in filter(None, path.remaining):
                ahead.setdefault(json.dumps(steps[: 1 + (steps[0]["pipe"] == "Split")]), []).append(steps)
            for group in ahead.values():
                branch, step = _Path(path.recipe, dict(path.vocabs), group), group[0][0]
                if "over" in step:
                    waiting.setdefault(step["over"], {}).setdefault(step["index"], []).append(branch)
                else:
                    paths.append(self._advanced(branch))
        return finished

    def _advanced(self, path: _Path) -> _Path:
        step, taken = path.remaining[0][0], "train"
        bundle = DataBundle(path.vocabs, {"train": DataSet(path.recipe)})
        self._apply(step, bundle)
        if step["pipe"] == "Split":
            taken = SPLIT_NAMES[path.remaining[0][1]["arguments"]["side"]]
        done = 1 + (step["pipe"] == "Split")
        return _Path(recipe_of(bundle[taken]), bundle.vocabs, [steps[done:] for steps in path.remaining])

    def _scanned(self, inputs: dict[int, list[_Path]]) -> list[_Path]:
        if not _is_complete(inputs):
            raise UsageError(_ONLY_PYTHON)  # It went over a split that was not written.
        bundle = DataBundle(datasets={str(index): DataSet(inputs[index][0].recipe) for index in sorted(inputs)})
        self._apply(inputs[0][0].remaining[0][0], bundle)
        return [
            _Path(recipe_of(bundle[str(index)]), path.vocabs, [steps[1:] for steps in path.remaining])
            for index, paths in inputs.items()
            for path in paths
        ]

    def _apply(self, step: Mapping[str, Any], bundle: DataBundle) -> None:
        name, arguments = step["pipe"], dict(step["arguments"])
        if name not in _PIPES:
            getattr(bundle, name.removeprefix("DataBundle."))(**arguments)
            return
        for vocabulary in self._vocabularies.values():
            hashes = (step.get("fingerprint"), step.get("tokenizer"))
            if isinstance(vocabulary, TokenVocabulary) and vocabulary.tokenizer.fingerprint in hashes:
                arguments["tokenizer"] = vocabulary.tokenizer
        if "templates" in step:
            arguments["chat_template"] = ChatTemplates(step["templates"], step["named_tokens"])
        if name != "IndexWords":
            built = _built(_PIPES[name], arguments)
            if "benchmarks" in step and json.loads(json.dumps(built.describe()["benchmarks"])) != step["benchmarks"]:
                raise InputError("A benchmark has changed since this run. Put it back, or verify without --source.")
            # The run that it went against may have grown since.
            (built.pinned(step["against_keys"]) if "against_keys" in step else built).process(bundle)
            return
        # Its words were counted on rows that may since have been divided, or put in another order.
        pipe = _PIPES[name](**arguments | {"count_on": None})
        stored = [
            each for each in self._vocabularies.values() if each is not None and not isinstance(each, TokenVocabulary)
        ]
        same = [each for each in stored if fingerprint_of(each) == step["vocabulary"]]
        pipe._index(bundle, same[0]) if same else pipe.process(bundle)


def _built(pipe: Any, arguments: dict[str, Any]) -> Any:
    """What a pipe takes as `*specs` is stored as a list under that name."""
    starred = inspect.getfullargspec(pipe).varargs or ""
    return pipe(*arguments.pop(starred, ()), **arguments)


def _is_complete(inputs: Mapping[int, list[_Path]]) -> bool:
    return len(inputs) == int(next(iter(inputs.values()))[0].remaining[0][0]["inputs"])
