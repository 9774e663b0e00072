"""What a run's description keeps of the benchmarks that it was decontaminated against."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, TypedDict

from databundle.arrays.batch import Source
from databundle.base.terminal import counted
from databundle.store.manifest import Manifest

_KEYS_SHOWN = 8


class Stretches(TypedDict):
    source: list[str]  # The file, the member and the unit.
    lines: str  # Such as "3,7-9".


class BenchmarkRecord(TypedDict):
    name: str
    content: str  # A hash of the items' places and texts.
    keys: list[str]  # Those that have a text long enough to match.
    items: int
    too_short: list[Stretches]


def stretches_of(places: Iterable[tuple[Source, int]]) -> list[Stretches]:
    found: list[Stretches] = []
    for source, its in groupby(places, lambda place: place[0]):
        runs = ([line for _, (_, line) in run] for _, run in groupby(enumerate(its), lambda each: each[1][1] - each[0]))
        lines = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
        found.append({"source": list(source), "lines": lines})
    return found


def too_short(record: BenchmarkRecord) -> Iterator[tuple[Source, int]]:
    for each in record["too_short"]:
        for stretch in each["lines"].split(","):
            first, _, last = stretch.partition("-")
            yield from ((Source(*each["source"]), line) for line in range(int(first), int(last or first) + 1))


def steps_named(manifest: Manifest, pipe: str) -> Iterator[dict[str, Any]]:
    for reading in manifest["run"]["readings"]:
        for steps in reading["steps"].values() if "steps" in reading else [reading["pipes"]]:
            yield from (step for step in steps if step["pipe"] == pipe)


def benchmarks_of(manifest: Manifest) -> list[BenchmarkRecord]:
    records = (record for step in steps_named(manifest, "Decontaminate") for record in step.get("benchmarks", ()))
    return list({(record["name"], record["content"]): record for record in records}.values())


def benchmark_line(record: BenchmarkRecord) -> str:
    keys = ", ".join(record["keys"][:_KEYS_SHOWN]) + ", ..." * (len(record["keys"]) > _KEYS_SHOWN)
    short = sum(1 for _ in too_short(record))
    return f"{record['name']}: {counted(record['items'], 'item')} (text from {keys}), {short:,} too short to match"
