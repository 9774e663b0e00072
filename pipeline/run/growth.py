"""Decides whether finished output can take in the files that its input has gained, and makes the job that adds them."""

from collections.abc import Mapping
from typing import Any

from databundle.base.addresses import redact
from databundle.base.errors import InputError
from databundle.recipe.narrowing import Narrowing, can_be_narrowed
from databundle.run.description import respelled
from databundle.run.job import Job
from databundle.store.differences import name_differences
from databundle.store.manifest import Manifest, Places, Reading


def growth_of(places: Places, job: Job, manifest: Manifest) -> Job | None:
    """The job for the new files alone, or None if there are none. Any other difference is an error."""
    if obstacle := _obstacle(job, manifest):
        raise InputError(f"{redact(places.prefix)} cannot grow{obstacle}")
    if not (gained := _gained(job, manifest)):
        return None
    narrow = Narrowing(lambda origin: gained.get(id(origin), []))
    return job.adding_to(manifest, {name: narrow(recipe) for name, recipe in job.recipes.items()})


def files_to_gain(job: Job, manifest: Manifest) -> int:
    """How many files a growth would add; 0 if there can be none."""
    return 0 if _obstacle(job, manifest) else sum(map(len, _gained(job, manifest).values()))


def _gained(job: Job, manifest: Manifest) -> dict[int, list[str]]:
    """The new files of each origin that has any, by its id."""
    gained = {}
    for split, recipe in job.recipes.items():
        held = _inputs_of(split, manifest)
        if names := [file.name for file in recipe.origin.files if file.name not in held]:
            gained[id(recipe.origin)] = names
    return gained


def _inputs_of(split: str, manifest: Manifest) -> Mapping[str, Any]:
    return next((each["inputs"] for each in manifest["run"]["readings"] if split in each["splits"]), {})


def _obstacle(job: Job, manifest: Manifest) -> str | None:
    """The end of a message: the reason, and the remedy."""
    afresh = "--overwrite to write it all again"
    if not job.run["repeatable"]:
        return (
            ": nothing vouches that a function of yours, or input without a modification time, is as it was. "
            f"In Python, give every call the same run_id. Pass {afresh}."
        )
    if not manifest["run"]["repeatable"]:
        return f": it is a merge, or was written from your own functions or data without a run_id. Pass {afresh}."
    written = {id(recipe.origin) for recipe in job.recipes.values()}
    # Only the fingerprint of a Scan's input vouches for a split that it went over and that is not written.
    ignored = {"over"} if all(id(origin) in written for origin in job.origins) else set()
    before = _settings(respelled(manifest["run"]), manifest, ignored)
    now = _settings(job.run, manifest, ignored)
    if before != now:
        only_files = _without_inputs(before) == _without_inputs(now)
        what = "files that it holds have changed or gone" if only_files else "its settings have changed"
        restore = "Put them back, with their modification times" if only_files else "Restore what it was written with"
        return f", as {what}:{name_differences(before, now)}\n{restore}, or pass {afresh}."
    if _gained(job, manifest) and any("limit" in (each["load"] or {}) for each in job.run["readings"]):
        return f": with --limit, new files may change which documents are the first. Pass {afresh}."
    if _gained(job, manifest) and not all(map(can_be_narrowed, job.recipes.values())):
        return f": its rows no longer come straight from files. Use lazy steps on what `load` gives, or pass {afresh}."
    return None


def _settings(run: Any, manifest: Manifest, ignored: set[str]) -> dict[str, Any]:
    """A run without its new files, and without the paths, which may name the same files in other words."""

    def steps(described: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [{name: value for name, value in step.items() if name not in ignored} for step in described]

    def reduced(reading: Reading) -> Reading:
        held = _inputs_of(min(reading["splits"]), manifest)
        result: Reading = {
            "splits": reading["splits"],
            "inputs": {name: file for name, file in reading["inputs"].items() if name in held},
            "load": reading["load"] and {**reading["load"], "paths": None},
            "pipes": steps(reading["pipes"]),
        }
        if "steps" in reading:
            result["steps"] = {split: steps(its) for split, its in reading["steps"].items()}
        return result

    return {**run, "readings": sorted(map(reduced, run["readings"]), key=lambda each: min(each["splits"]))}


def _without_inputs(run: Mapping[str, Any]) -> Mapping[str, Any]:
    return {**run, "readings": [{**reading, "inputs": None} for reading in run["readings"]]}
