"""inspect --dropped: the reasons for which a run dropped documents, or examples for one, read again from the source."""

import contextlib
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from databundle.arrays.batch import LINE, Batch, Source
from databundle.arrays.conversation import MESSAGES
from databundle.arrays.conversations import holds_conversations
from databundle.arrays.drops import CONTAMINATED, holds_text
from databundle.base.errors import DataBundleError
from databundle.loaders import load
from databundle.pipes.whole_texts import whole_texts
from databundle.recipe.recipe import Recipe, recipe_of
from databundle.run.summary import BAD_RECORDS, inspect_command, loss_lines
from databundle.scripts.show_benchmarks import item_texts
from databundle.scripts.side_by_side import MOST_COMPARED, columns, excerpt, excerpts
from databundle.store.dropped import MATCH, UNLISTED_BECAUSE, documents_in
from databundle.store.manifest import Reading
from databundle.tools.dropped import first_dropped, losses_in
from databundle.tools.matches import Place, with_earlier, written_texts
from databundle.tools.stored_run import StoredRun

_EXAMPLES = 10
_SECONDS = 10
_TOKENS_DECODED = 2000


def find_dropped(prefix: str, reason: str) -> dict[str, Any]:
    """As JSON values. With no reason, the totals of each."""
    run = StoredRun.open(prefix)
    losses = losses_in(run)
    if not reason:
        return {"dropped": {name: {"documents": documents_in(loss), **loss} for name, loss in losses.items()}}
    assert run.manifest
    examples, loss = first_dropped(run, reason, _EXAMPLES), losses[reason]
    field = loss.get("field", "")
    texts = _read_again(list(map(_place, examples)), run.manifest["run"]["readings"], field)
    for each in examples:
        match = {name.removeprefix("match_"): each.pop(name) for name in MATCH}
        each |= texts[_place(each)] | {"match": None if match["line"] is None else match}
    matched = [_place(each["match"]) for each in examples if each["match"]]
    others = _items(run, matched) if reason == CONTAMINATED else _kept_copies(run, matched, field)
    for each in examples:
        if each["match"]:
            each["match"] |= others[_place(each["match"])]
        _shorten(each, each["match"], shared=reason == CONTAMINATED)
    return {"reason": reason, "documents": documents_in(loss), **loss, "examples": examples}


def _place(row: Mapping[str, Any]) -> Place:
    return Source(row["file"], row["member"], row["unit"]), row["line"]


def _items(run: StoredRun, places: Sequence[Place]) -> dict[Place, dict[str, Any]]:
    assert run.manifest
    texts = item_texts(run.manifest, set(places))
    gone = {"text": None, "note": "the benchmark is gone or has changed, or only Python can read it"}
    return {place: {"text": texts[place]} if place in texts else gone for place in places}


def _kept_copies(run: StoredRun, places: Sequence[Place], field: str) -> dict[Place, dict[str, Any]]:
    """From the source, which may be that of an earlier run, or failing that from the shards."""
    runs = with_earlier(run)
    found = _read_again(
        places, [its for each in runs if each.manifest for its in each.manifest["run"]["readings"]], field
    )
    if missing := {place for place in places if found[place]["text"] is None}:
        for place, text in written_texts(runs, missing, _TOKENS_DECODED, _SECONDS).items():
            found[place] = {"text": text, "note": "decoded from the shards"}
    return found


def _shorten(example: dict[str, Any], match: dict[str, Any] | None, *, shared: bool) -> None:
    if match and example["text"] is not None and match["text"] is not None and "note" not in match:
        with contextlib.suppress(DataBundleError):  # Without the extra that knows words, nothing is marked.
            example["text"], match["text"] = excerpts(example["text"], match["text"], shared=shared)
            return
    for each in filter(None, (example, match)):
        each["text"] = each["text"] and excerpt(each["text"])


def dropped_lines(found: Mapping[str, Any], prefix: str) -> Iterator[str]:
    if "dropped" in found:
        yield from loss_lines(found["dropped"]) or ["Nothing was dropped."]
        losses = list(found["dropped"].values())
        if listed := [reason for reason, loss in found["dropped"].items() if loss["listed"]]:
            yield f"\nFor examples: {inspect_command(prefix)} --dropped {shlex.quote(listed[0])}"
    else:
        losses = [found]
        shown = f". The first {len(found['examples'])}:" * bool(found["examples"])
        yield loss_lines({found["reason"]: losses[0]})[0] + shown
        is_item = found["reason"] == CONTAMINATED
        if any(each["match"] for each in found["examples"]):
            other, marked = ("the item", "shared words") if is_item else ("the kept copy", "words that differ")
            yield f"Each is on the left, and {other} on the right. [[ ]] marks {marked}."
        for each in found["examples"]:
            if not each["match"]:
                yield f"\n{_named(each)}\n    {_shown(each)}"
                continue
            more = f" (and {len(each['also_matched']):,} more)" if each["also_matched"] else ""
            yield f"\nDropped  {_named(each)}\n{'Item' if is_item else 'Kept':<9}{_named(each['match'])}{more}"
            yield from columns(_shown(each), _shown(each["match"]))
    if unlisted := sum(loss.get("unlisted", 0) for loss in losses):
        yield f"\nThe list lacks {unlisted:,} of them: {UNLISTED_BECAUSE}."


def _named(row: Mapping[str, Any]) -> str:
    source, line = _place(row)
    return _one_line(source.place(line))


def _shown(row: Mapping[str, Any]) -> str:
    parts = [row.get("note") and f"({row['note']})", row["text"]]
    return _one_line(" ".join(filter(None, parts))) or "(no text)"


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
            arguments: dict[str, Any] = {**reading["load"], "paths": {"train": file}, "columns": (), "limit": None}
            if arguments.get("format") == "parallel":  # One side cannot be read alone.
                arguments["paths"] = reading["load"]["paths"]
            then = {(name, each["size"], each["fingerprint"]) for name, each in reading["inputs"].items()}
            for dataset in load(**arguments, on_error="skip", max_errors=2**62).datasets.values():
                files = (recipe := recipe_of(dataset)).origin.files
                if file in (now.name for now in files) and then.issuperset(files):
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
    if MESSAGES in batch and holds_conversations(batch[MESSAGES]):
        batch, field = batch.with_field(MESSAGES, whole_texts(batch, MESSAGES, with_system=True).strings()), MESSAGES
    name = next((name for name in [field, *batch.fields] if name in batch and holds_text(batch[name].type)), None)
    for row in np.flatnonzero(np.isin(batch[LINE].to_numpy(), [line for _, line in wanted])).tolist():
        if (place := batch.place(row)) in wanted:
            cell = batch[name][row].as_py() if name else None
            text = "\n\n".join(filter(None, cell)) if isinstance(cell, list) else cell or ""
            yield place, {"text": text[:MOST_COMPARED]}
