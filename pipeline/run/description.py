"""A run as its manifest and checkpoints describe it, and whether two descriptions are of the same run.

A reading gives its stages as `pipes`, and each split's Moves as an arrangement. That is the whole story where the
Moves come in the usual order after stages that all the splits share. Any other reading also has `steps`.
"""

import copy
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from databundle.recipe.moves import MOVES, Dealing, Packing, Shuffling, Side
from databundle.recipe.recipe import Recipe
from databundle.recipe.scans import Scanning
from databundle.recipe.steps import Description, Stage
from databundle.store.manifest import Manifest, Reading, Run
from databundle.tokenizers.loading import canonical_name


def describe_reading(recipes: Mapping[str, Recipe], run_id: str | None) -> Reading:
    first = next(iter(recipes.values()))
    histories = {name: _shortened(recipe.history()) for name, recipe in recipes.items()}
    pipes = [[step for step in history if step["pipe"] not in MOVES] for history in histories.values()]
    arguments = first.origin.arguments
    reading: Reading = {
        "splits": {name: _arrangement(recipe) for name, recipe in recipes.items()},
        "inputs": {file.name: {"size": file.size, "fingerprint": file.fingerprint} for file in first.origin.files},
        "load": None if arguments is None else dict(arguments),
        "pipes": pipes[0],
    }
    moved_before = run_id is None and any(step["pipe"] in MOVES for step in first.origin.applied)
    if moved_before or any(each != pipes[0] for each in pipes) or not all(map(_is_in_usual_order, recipes.values())):
        reading["steps"] = histories
    return reading


def _shortened(history: Sequence[Description]) -> list[dict[str, Any]]:
    """Without a Truncate that is done again just after an AppendEOD, as the ids are the same."""
    kept: list[dict[str, Any]] = []
    for number, step in enumerate(history):
        following = [each for each in history[number + 1 :] if each["pipe"] not in MOVES][:2]
        if not (step["pipe"] == "Truncate" and following[1:] == [step] and following[0]["pipe"] == "AppendEOD"):
            kept.append(dict(step))
    return kept


def _arrangement(recipe: Recipe) -> dict[str, Any]:
    found: dict[str, Any] = {"hands": None, "side": None, "shuffle_seed": None, "packing": None}
    for step in recipe.steps:
        if isinstance(step, Dealing):
            found["hands"] = step.hands
        elif isinstance(step, Side):
            found["side"] = step.side
        elif isinstance(step, Shuffling):
            found["shuffle_seed"] = step.seed
        elif isinstance(step, Packing):
            sizes = {"method": step.method, "seq_length": step.seq_length}
            found["packing"] = {**sizes, "field": step.field, "pad_id": step.pad_id}
    return found | {"shard_size": recipe.shard_size}


def _is_in_usual_order(recipe: Recipe) -> bool:
    moves: list[str] = []
    for step in recipe.steps:
        if (name := (step.describe() or {}).get("pipe")) in MOVES:
            moves.append(name)
        elif (moves and (isinstance(step, Scanning) or step.drops_rows)) or (
            "Pack" in moves and isinstance(step, Stage)
        ):
            return False
    return all(MOVES.index(a) < MOVES.index(b) for a, b in pairwise(moves)) and not {"Deal", "Side"} <= set(moves)


def respelled(stored: Any) -> Any:
    """A stored description with each built-in tokenizer under its one name: it may say 20b for 20B.

    When each file was added is left out too, as no new run knows it.
    """
    keys = copy.deepcopy(stored["keys"])
    readings = [{**reading, "pipes": copy.deepcopy(reading["pipes"])} for reading in stored["readings"]]
    for reading in readings:
        files = reading["inputs"].items()
        reading["inputs"] = {name: {n: fact for n, fact in file.items() if n != "growth"} for name, file in files}
    for entry in [*keys.values(), *(pipe.get("arguments", {}) for each in readings for pipe in each["pipes"])]:
        if isinstance(entry.get("tokenizer"), str):
            entry["tokenizer"] = canonical_name(entry["tokenizer"])
    return {**stored, "keys": keys, "readings": readings}


def comparable(manifest: Manifest, run: Run) -> tuple[Any, Any]:
    """A finished run and a new one, each reduced to what must agree for the new one to stand in its place."""
    before: Any = respelled(manifest["run"])
    now: Any = run
    for name, key in run["keys"].items() if "run_version" not in manifest else ():
        if "follows" in key and name in before["keys"]:  # Version 1 knew that only where a pipe had found it out.
            before["keys"][name].setdefault("follows", key["follows"])
    if "run_version" not in manifest and _was_described_in_part(before, now):
        return _in_outline(before), _in_outline(now)
    if now["repeatable"]:
        return before, now
    shared = before.keys() & now.keys()
    before, now = (
        {n: each[n] for n in shared} | {"readings": [*map(_by_size, each["readings"])]} for each in (before, now)
    )
    return before, now


def _was_described_in_part(before: Run, now: Run) -> bool:
    """Version 1 forgot the input's options and the Moves of rows that it had computed, and might read a split alone."""
    forgot = any(reading["load"] is None for reading in before["readings"])
    return forgot or (len(before["readings"]) > len(now["readings"]) > 0 and _splits(before) == _splits(now))


def _splits(run: Run) -> list[str]:
    return [name for reading in run["readings"] for name in reading["splits"]]


def _in_outline(run: Run) -> Any:
    readings = []
    for reading in run["readings"]:
        inputs = (reading if run["run_id"] else _by_size(reading))["inputs"]
        for name in reading["splits"]:
            steps = reading["steps"][name] if "steps" in reading else reading["pipes"]
            pipes = [step for step in steps if step["pipe"] not in MOVES]
            size = {"shard_size": reading["splits"][name]["shard_size"]}
            readings.append({"splits": {name: size}, "inputs": inputs, "load": None, "pipes": pipes})
    return {"run_id": run["run_id"], "keys": run["keys"], "readings": readings}


def _by_size(reading: Reading) -> Reading:
    """A run that is always written afresh may come from a cell that writes its input again too."""
    return {**reading, "inputs": {name: {"size": file["size"]} for name, file in reading["inputs"].items()}}


def same_reading(one: Reading, other: Reading) -> bool:
    """Whether two passes make the same checkpoints, whatever other splits were loaded with them."""
    stripped = [{**each, "load": each["load"] and {**each["load"], "paths": None}} for each in (one, other)]
    return stripped[0] == stripped[1]
