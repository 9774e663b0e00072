"""Joins what a growth has made to what the run held: the manifest and the lists. No old shard is opened."""

import uuid
from collections import Counter
from collections.abc import Mapping

from databundle.base import storage
from databundle.base.addresses import redact
from databundle.base.errors import InputError
from databundle.run.summary import BAD_RECORDS
from databundle.store.commit import Sidecars, StagedFile
from databundle.store.dropped import DROPPED_LIST, ListWriter, Loss, documents_in, read_list
from databundle.store.manifest import GROWN_VERSION, Growth, KeyCounts, Manifest, Places, Reading, Run, losses_of


def summed(before: Mapping[str, KeyCounts], added: Mapping[str, KeyCounts]) -> dict[str, KeyCounts]:
    def both(one: dict[str, int], other: dict[str, int]) -> dict[str, int]:
        return {name: one.get(name, 0) + other.get(name, 0) for name in sorted({*one, *other})}

    return {
        key: {
            "records_read": old["records_read"] + added[key]["records_read"],
            "written": old["written"] + added[key]["written"],
            "dropped": both(old["dropped"], added[key]["dropped"]),
            "other": both(old["other"], added[key]["other"]),
        }
        for key, old in before.items()
    }


def appended(
    places: Places, before: Manifest, added: Manifest, sidecars: Sidecars, whole: Run, staging: str
) -> tuple[Manifest, Sidecars]:
    """The grown run's manifest, and the sidecars that change. `whole` describes the run over all its files."""
    growth: Growth = {
        "command": added["command"],
        "libraries": added["libraries"],
        "pairs": [pair["name"] for pair in added["pairs"]],
    }
    growths = [*before.get("growths", []), growth]
    groups = list(dict.fromkeys((pair["split"], pair["key"]) for pair in before["pairs"]))
    manifest: Manifest = {
        **added,
        "version": GROWN_VERSION,
        "command": before["command"],
        "libraries": before["libraries"],
        "run": {**whole, "readings": [_dated(each, before["run"], len(growths)) for each in whole["readings"]]},
        "counts": summed(before["counts"], added["counts"]),
        "pairs": sorted(before["pairs"] + added["pairs"], key=lambda pair: groups.index((pair["split"], pair["key"]))),
        "sidecars": dict(before["sidecars"]),
        "growths": growths,
    }
    if "stored_keys" in before:
        manifest["stored_keys"] = dict(before["stored_keys"])
    changed = {name: data for name, data in sidecars.items() if name not in before["sidecars"]}
    if isinstance(bad := sidecars.get(BAD_RECORDS), bytes) and BAD_RECORDS in before["sidecars"]:
        changed[BAD_RECORDS] = storage.read(_intact(places, before, BAD_RECORDS)) + bad
    losses = losses_of(before)
    if "dropped" in added:
        losses, file = _joined_lists(places, before, added["dropped"], sidecars.get(DROPPED_LIST), staging)
        changed |= {DROPPED_LIST: file} if file else {}
    if losses:
        manifest["dropped"] = losses
    return manifest, changed


def _dated(reading: Reading, before: Run, growth: int) -> Reading:
    """With its files in the order in which they were read, and each later one under the number of its growth."""
    held = next(each["inputs"] for each in before["readings"] if each["splits"].keys() == reading["splits"].keys())
    new = {name: {**file, "growth": growth} for name, file in reading["inputs"].items() if name not in held}
    return {**reading, "inputs": held | new}


def _joined_lists(
    places: Places, before: Manifest, added: Mapping[str, Loss], new_list: object, staging: str
) -> tuple[dict[str, Loss], StagedFile | None]:
    lists = [_intact(places, before, DROPPED_LIST)] if DROPPED_LIST in before["sidecars"] else []
    lists += [new_list.address] if isinstance(new_list, StagedFile) else []
    told, counted = [*losses_of(before).items(), *added.items()], Counter[str]()
    for reason, loss in told:
        counted[reason] += documents_in(loss)
    with ListWriter(address := f"{staging}/{uuid.uuid4().hex}.dropped") as writer:
        for each in lists:
            for rows in read_list(each):
                writer.add_group(rows)
        losses, record = writer.finish(counted)
    for reason, loss in told:
        losses[reason] = {**loss, **losses[reason]}
    return losses, StagedFile(address, record) if record else None


def _intact(places: Places, manifest: Manifest, name: str) -> str:
    """Or damage would gain a fresh checksum."""
    if storage.describe(address := places.sidecar(name)) != manifest["sidecars"][name]:
        raise InputError(f"{redact(address)} has changed. Copy it again, or pass --overwrite to write it all again.")
    return address
