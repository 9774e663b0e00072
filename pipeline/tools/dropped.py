"""What is done with a finished run's list of dropped documents: it is checked, sampled and merged."""

import uuid
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import Any

import pyarrow.compute as pc

from databundle.base.addresses import redact
from databundle.base.errors import InputError, UsageError
from databundle.store.commit import StagedFile
from databundle.store.dropped import DROPPED_LIST, ListWriter, Loss, add_up, documents_in, no_loss, read_list
from databundle.store.manifest import damaged, losses_of
from databundle.tools import pair_checks
from databundle.tools.stored_run import StoredRun

_GROUPS_SEARCHED = 16


def check_dropped(run: StoredRun) -> None:
    """The list has what the manifest says of it, and that is what was counted."""
    assert run.manifest
    manifest, address = run.manifest, run.places.sidecar(DROPPED_LIST)
    found: dict[str, Loss] = {}
    for rows in read_list(address) if DROPPED_LIST in manifest["sidecars"] else ():
        add_up(found, rows)
    losses, counts = losses_of(manifest), [each["dropped"] for each in manifest["counts"].values()]
    for reason in dict.fromkeys([*found, *losses, *(reason for each in counts for reason in each)]):
        held, told = found.get(reason, no_loss()), losses.get(reason, no_loss())
        if any(held[name] != told[name] for name in ("listed", "text_bytes", "tokens")):
            raise InputError(
                f"{redact(address)} does not hold what the manifest says of {reason!r}: it lists {held['listed']:,} "
                f"documents where the manifest has {told['listed']:,}, or their sizes differ. Write the run again."
            )
        numbers = [each.get(reason, 0) for each in counts]
        # A merge may have joined runs with different keys.
        if not max(numbers) <= documents_in(told) <= (max if manifest["run"]["repeatable"] else sum)(numbers):
            raise damaged(run.places, f"its entries counts and dropped disagree on {reason!r}")


def losses_in(run: StoredRun) -> dict[str, Loss]:
    if not run.manifest:
        raise UsageError("What was dropped is recorded in a run's .meta folder, and these shards have none.")
    return losses_of(run.manifest)


def first_dropped(run: StoredRun, reason: str, count: int) -> list[dict[str, Any]]:
    """The first rows of the list that have this reason. Only a bounded stretch of it is read."""
    losses = losses_in(run)
    if reason not in losses:
        known = f"The reasons are: {', '.join(map(repr, losses))}." if losses else "This run dropped nothing."
        raise UsageError(f"Nothing was dropped for the reason {reason!r}. {known}")
    found: list[dict[str, Any]] = []
    if count := min(count, losses[reason]["listed"]):
        groups = read_list(run.places.sidecar(DROPPED_LIST), losses[reason].get("first_group", 0))
        for rows in islice(groups, _GROUPS_SEARCHED):
            found += rows.filter(pc.equal(rows["reason"], reason))[: count - len(found)].to_pylist()
            if len(found) == count:
                break
    return found


def merge_dropped(runs: Sequence[StoredRun], folder: str) -> tuple[dict[str, Loss], StagedFile | None]:
    """The lists of the whole runs among these, one after another."""
    address, counted, fields = f"{folder}/{uuid.uuid4().hex}.dropped", Counter[str](), dict[str, str]()
    with ListWriter(address) as writer:
        for run in runs:
            if not (run.is_whole and run.manifest):
                continue
            for reason, loss in losses_of(run.manifest).items():
                counted[reason] += documents_in(loss)
                fields |= {reason: loss["field"]} if "field" in loss else {}
            if record := run.manifest["sidecars"].get(DROPPED_LIST):
                pair_checks.check_file(run.places.sidecar(DROPPED_LIST), record)
                for rows in read_list(run.places.sidecar(DROPPED_LIST)):
                    writer.add_group(rows)
        losses, written = writer.finish(counted)
    for reason, field in fields.items():
        losses[reason]["field"] = field
    return losses, StagedFile(address, written) if written else None
