"""inspect --dropped: the reasons for which a run dropped documents, or examples for one, read again from the source."""

import contextlib
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from databundle.arrays.batch import LINE, Batch, Source
from databundle.arrays.drops import holds_text
from databundle.base.addresses import redact
from databundle.base.errors import DataBundleError
from databundle.loaders import load
from databundle.recipe.recipe import Recipe, recipe_of
from databundle.run.summary import BAD_RECORDS, loss_lines
from databundle.store.dropped import UNLISTED_BECAUSE, documents_in
from databundle.store.manifest import Reading
from databundle.tools.dropped import first_dropped, losses_in
from databundle.tools.stored_run import StoredRun

Place = tuple[Source, int]

_EXAMPLES, _CHARACTERS = 10, 300
_SECONDS = 10


def find_dropped(prefix: str, reason: str) -> dict[str, Any]:
    """As JSON values. With no reason, the totals of each."""
    run = StoredRun.open(prefix)
    losses = losses_in(run)
    if not reason:
        return {"dropped": {name: {"documents": documents_in(loss), **loss} for name, loss in losses.items()}}
    assert run.manifest
    examples, loss = first_dropped(run, reason, _EXAMPLES), losses[reason]
    places = [(Source(each["file"], each["member"], each["unit"]), each["line"]) for each in examples]
    texts = _read_again(places, run.manifest["run"]["readings"], loss.get("field", ""))
    examples = [each | texts[place] for each, place in zip(examples, places, strict=True)]
    return {"reason": reason, "documents": documents_in(loss), **loss, "examples": examples}


def dropped_lines(found: Mapping[str, Any], prefix: str) -> Iterator[str]:
    if "dropped" in found:
        yield from loss_lines(found["dropped"]) or ["Nothing was dropped."]
        losses = list(found["dropped"].values())
        if listed := [reason for reason, loss in found["dropped"].items() if loss["listed"]]:
            yield f"\nFor examples: databundle inspect {shlex.quote(redact(prefix))} --dropped {shlex.quote(listed[0])}"
    else:
        losses = [found]
        shown = f". The first {len(found['examples'])}:" * bool(found["examples"])
        yield loss_lines({found["reason"]: losses[0]})[0] + shown
        for each in found["examples"]:
            yield "\n" + _one_line(Source(each["file"], each["member"], each["unit"]).place(each["line"]))
            yield "    " + (f"({each['note']})" if each["text"] is None else _one_line(each["text"]) or "(no text)")
    if unlisted := sum(loss.get("unlisted", 0) for loss in losses):
        yield f"\nThe list lacks {unlisted:,} of them: {UNLISTED_BECAUSE}."


def _one_line(text: str) -> str:
    return text.replace("\n", r"\n")


def _read_again(places: Sequence[Place], readings: Sequence[Reading], field: str) -> dict[Place, dict[str, Any]]:
    """For each place the start of its `text`, or a `note` on why there is none."""
    found: dict[Place, dict[str, Any]] = {}
    deadline = time.monotonic() + _SECONDS
    for file in dict.fromkeys(source.file for source, _ in places):
        wanted = {place for place in places if place[0].file == file}
        note = "the source is gone or has changed, or only Python can read it"
        with contextlib.suppress(DataBundleError, _OutOfTimeError):
            if time.monotonic() < deadline and (recipe := _unchanged(file, readings)):
                for batch in _batches(recipe, deadline):
                    found |= dict(_texts_in(batch, wanted, field))
                    if wanted <= found.keys():
                        break
        if time.monotonic() >= deadline:
            note = f"not reached in {_SECONDS} seconds of reading"
        found |= {place: {"text": None, "note": note} for place in wanted - found.keys()}
    return found


def _unchanged(file: str, readings: Sequence[Reading]) -> Recipe | None:
    for reading in readings:
        if file in reading["inputs"] and reading["load"]:
            arguments: dict[str, Any] = {**reading["load"], "paths": {"train": file}, "columns": ()}
            recipe = recipe_of(load(**arguments, on_error="skip", max_errors=2**62)["train"])
            then = reading["inputs"][file]
            if [now[1:] for now in recipe.origin.files] == [(then["size"], then["fingerprint"])]:
                return recipe
    return None


class _OutOfTimeError(Exception):
    pass


def _batches(recipe: Recipe, deadline: float) -> Iterator[Batch]:
    """Not a Pass, which may go over all of a file before its first batch."""
    lines_before = 0
    for partition in recipe.partitions:
        lines_before, lines_read = lines_before * partition.continues, 0
        for chunk in partition.chunks():
            if time.monotonic() >= deadline:
                raise _OutOfTimeError
            batch = chunk.read()
            lines_read = max(lines_read, batch.lines_read)
            yield batch.renumbered(lines_before)
        lines_before += lines_read


def _texts_in(batch: Batch, wanted: set[Place], field: str) -> Iterator[tuple[Place, dict[str, Any]]]:
    for record in batch.bad:
        if (record.source, record.line) in wanted:
            yield (record.source, record.line), {"text": None, "note": f"unreadable: see {BAD_RECORDS}"}
    name = next((name for name in [field, *batch.fields] if name in batch and holds_text(batch[name].type)), None)
    for row in np.flatnonzero(np.isin(batch[LINE].to_numpy(), [line for _, line in wanted])).tolist():
        if (place := batch.place(row)) in wanted:
            cell = batch[name][row].as_py() if name else None
            text = "\n\n".join(filter(None, cell)) if isinstance(cell, list) else cell or ""
            yield place, {"text": text[:_CHARACTERS] + "…" * (len(text) > _CHARACTERS)}
