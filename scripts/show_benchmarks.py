"""inspect --benchmarks: how many documents each item of a benchmark matched, and which items are too short to."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from databundle.arrays.batch import Source
from databundle.base.errors import DataBundleError, UsageError
from databundle.base.terminal import counted
from databundle.pipes.decontaminate.benchmarks import read_benchmark
from databundle.store.benchmarks import benchmark_line, benchmarks_of, steps_named, too_short
from databundle.store.manifest import Manifest
from databundle.tools.matches import Place, item_hits
from databundle.tools.stored_run import StoredRun

_CHARACTERS = 68


def item_texts(manifest: Manifest, places: Collection[Place]) -> dict[Place, str]:
    """From those benchmarks that can be read again, and are as they were."""
    steps = steps_named(manifest, "Decontaminate")
    specs = {spec for step in steps for spec in step["arguments"]["benchmarks"]}
    found: dict[Place, list[str]] = {}
    for record in benchmarks_of(manifest) if places else ():
        with contextlib.suppress(DataBundleError):
            if record["name"] in specs and (read := read_benchmark(record["name"])).digest() == record["content"]:
                for place in filter(read.items.__contains__, places):
                    texts = read.items[place]
                    used = [text for key, text in texts if key in record["keys"]]
                    found.setdefault(place, []).extend(used or [text for _, text in texts])
    return {place: "\n".join(dict.fromkeys(texts)) for place, texts in found.items()}


def find_benchmarks(prefix: str) -> dict[str, Any]:
    """As JSON values."""
    run = StoredRun.open(prefix)
    if not (run.manifest and (records := benchmarks_of(run.manifest))):
        raise UsageError("These shards record no benchmark. A run records those that --decontaminate names.")
    hits = item_hits(run)
    short = list(dict.fromkeys(place for record in records for place in too_short(record)))
    texts = item_texts(run.manifest, {*hits, *short})

    def item(place: Place) -> dict[str, Any]:
        return {**place[0]._asdict(), "line": place[1], "text": texts.get(place)}

    return {
        "benchmarks": records,
        "hits": [item(place) | {"documents": hits[place]} for place in sorted(hits, key=lambda p: (-hits[p], p))],
        "too_short": list(map(item, short)),
    }


def benchmark_lines(found: Mapping[str, Any]) -> Iterator[str]:
    yield from map(benchmark_line, found["benchmarks"])
    yield f"\n{counted(len(found['hits']), 'item')} found" + ", with the documents dropped:" * bool(found["hits"])
    for each in found["hits"]:
        yield from _item_lines(f"{each['documents']:,}", each)
    if found["too_short"]:
        yield f"\n{counted(len(found['too_short']), 'item')} too short to match:"
    for each in found["too_short"]:
        yield from _item_lines("", each)


def _item_lines(figure: str, item: Mapping[str, Any]) -> Iterator[str]:
    place = Source(item["file"], item["member"], item["unit"]).place(item["line"])
    yield f"{figure:>7}  " + place.replace("\n", r"\n")
    if text := " ".join((item["text"] or "").split()):
        yield " " * 11 + text[:_CHARACTERS] + "…" * (len(text) > _CHARACTERS)
