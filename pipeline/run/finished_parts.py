"""From complete parts to staged pairs: the counts, the plans and the list of bad records."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import groupby
from operator import itemgetter

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import DROPPED, READ, BadRecord, Counts
from databundle.base.errors import UnsoundWorkError
from databundle.base.storage import FileRecord
from databundle.layout import plan
from databundle.layout.spans import Opens, Spans
from databundle.recipe.passes import too_many_errors
from databundle.recipe.routes import NOT_WRITTEN, Route
from databundle.run.assembly import Label, PairPlan
from databundle.run.flattening import WRITTEN
from databundle.run.job import Job, SharedPass, promises_of
from databundle.run.parts import Names, Part, Parts
from databundle.run.row_assembly import RowQueue, RowsPlan, row_groups
from databundle.store.manifest import VALUES, KeyCounts, Places
from databundle.tokenizers.loading import name_for_transformers


def number_lines(one_pass: SharedPass, parts: Sequence[Part]) -> list[BadRecord]:
    """Tell each part how many lines of its file precede its partition. Returns the bad records, with true lines."""
    bad: list[BadRecord] = []
    lines_before = 0
    for number, group in groupby(parts, lambda part: part.partition):
        lines_before *= one_pass.flattened.partitions[number].continues
        lines_read = 0
        for part in group:
            part.lines_before, lines_read = lines_before, max(lines_read, part.lines_read)
            bad += [record._replace(line=record.line + lines_before) for record in part.bad]
        lines_before += lines_read
    if len(bad) > (limit := one_pass.flattened.max_errors):
        raise too_many_errors(limit, bad[limit])
    return bad


def list_bad_records(records: Sequence[BadRecord]) -> bytes:
    return "".join(json.dumps(_encode_bad_record(record)) + "\n" for record in records).encode()


def _encode_bad_record(record: BadRecord) -> dict[str, object]:
    place = {"file": record.source.file, "member": record.source.member, "unit": record.source.unit}
    return {**place, "line": record.line, "reason": record.reason, "detail": record.detail}


def count_key(job: Job, parts: Sequence[Sequence[Part]], field: str, *, of_records: bool = True) -> KeyCounts:
    counts: Counter[str] = Counter()
    for one_pass, its_parts in zip(job.passes, parts, strict=True):
        total: Counts = Counter()
        for part in its_parts:
            total.update(part.counts)
        # Counts of the text field, such as ftfy's, belong to the ids that were made from it.
        owners = {
            "" if of_records else field,
            field,
            *(recipe.schema[field].text for recipe in one_pass.splits.values()),
        }
        for (owner, what), count in total.items():
            if owner in owners:
                counts[what] += count
        wanted = {route.side and route.side.move.side for route in one_pass.routes.values()}
        for what in [what for what in counts if what.startswith(f"{WRITTEN} ")]:
            side = int(what.removeprefix(WRITTEN))
            counts[WRITTEN if wanted & {None, side} else NOT_WRITTEN] += counts.pop(what)
    read, written = counts.pop(READ, 0), counts.pop(WRITTEN, 0)
    dropped = {what.removeprefix(DROPPED): n for what, n in sorted(counts.items()) if what.startswith(DROPPED)}
    other = {what: n for what, n in sorted(counts.items()) if not what.startswith(DROPPED)}
    return {"records_read": read, "written": written, "dropped": dropped, "other": other}


def count_columns(job: Job, parts: Sequence[Sequence[Part]]) -> dict[str, int]:
    """What was changed in the ids or text of the columns that are no key."""
    counts: Counter[str] = Counter()
    for column in job.run.get("columns", [])[1:]:
        if "follows" not in column and column.get("holds") != VALUES:
            other = count_key(job, parts, column["field"], of_records=False)["other"]
            counts.update({f"{what} ({column['name']})": count for what, count in other.items()})
    return counts


def plan_pairs(
    job: Job,
    one_pass: SharedPass,
    store: Parts,
    parts: Sequence[Part],
    places: Places,
    staging: str,
    schema: pa.Schema | None,
) -> Iterator[PairPlan | RowsPlan]:
    """A plan for each pair of a pass. Draw the blocks of one shard's plan before asking for the next.

    `schema` is that of the rows, for a format that has them.
    """
    names, columns = Names(), job.run.get("columns", [])

    @cache
    def spans_for_all_splits(number: int, width: int) -> list[Spans]:
        return plan.kept(store.spans(parts, number, width, names))

    def spans(route: Route, number: int, width: int) -> Iterable[Spans]:
        several = len(one_pass.splits) > 1
        blocks = spans_for_all_splits(number, width) if several else store.spans(parts, number, width, names)
        return route.side.move.plan(blocks) if route.side else blocks

    for split, recipe in one_pass.splits.items():
        route = one_pass.routes[split]
        for number, (key, described) in enumerate(job.run["keys"].items()):
            dtype, first = np.dtype(described["dtype"]), job.first_shard(split, key)
            if job.grows and not any(map(_has_documents, spans(route, number, dtype.itemsize))):
                continue
            blocks = route.plan(spans(route, number, dtype.itemsize))
            blocks = _some_tokens(blocks, split, key, cut_by_hash=bool(recipe.sides))
            size, writer = recipe.shard_size, job.writer
            ready = None if size or route.side or route.moves else _whole_file(store, parts, number)
            if (most := writer.max_tokens) and not (ready and ready[1]["size"] <= most * dtype.itemsize):
                size, ready = min(size or most, most), None
            shards: Iterable[tuple[int | None, Iterable[Spans]]] = [(first or None, blocks)]
            if size:
                numbered = groupby(plan.sharded(blocks, size, writer.max_sequences), itemgetter(0))
                shards = ((first + shard, map(itemgetter(1), group)) for shard, group in numbered)
            promises = promises_of(recipe.schema[described["field"]])
            if "masked" in described and promises["pad_id"] is not None:
                promises["pad_id"] = 0
            tokenizer = name_for_transformers(described["tokenizer"] or "") or described["tokenizer"]
            others = [
                RowQueue(route.plan(spans(route, index, np.dtype(column["dtype"]).itemsize)))
                for index, column in enumerate(columns[1:], 1)
            ]
            for shard, its_blocks in shards:
                name = writer.shard_name(
                    places.stem, split if job.names_splits else None, shard, key, described["level"]
                )
                label = Label(name, split, key, dtype, promises, writer, tokenizer)
                if schema is None:
                    yield PairPlan(staging, label, its_blocks, names.files, names.sources, ready)
                else:
                    groups = row_groups(its_blocks, others, columns)
                    yield RowsPlan(staging, label, columns, schema, groups, names.files, names.sources)


def _has_documents(block: Spans) -> bool:
    return bool((block["opens"] != Opens.DROPPED_DOCUMENT).any())


def _some_tokens(blocks: Iterator[Spans], split: str, key: str, *, cut_by_hash: bool) -> Iterator[Spans]:
    """The blocks without their dropped documents. No reader can open an empty pair, so that is an error."""
    tokens = 0
    for block in blocks:
        if len(kept := block.compress(block["opens"] != Opens.DROPPED_DOCUMENT)):
            tokens += int(kept["length"].sum())
            yield kept
    if not tokens and cut_by_hash:
        raise UnsoundWorkError(
            f"The split {split!r} received no documents. Give it a larger share or 0, or try another --seed. "
            "If the corpus is a few huge documents, --split-docs makes more of them."
        )
    if not tokens:
        raise UnsoundWorkError(
            f"No documents to write: the split {split!r} has no text under {key!r}. Check the input."
        )


def _whole_file(store: Parts, parts: Sequence[Part], key: int) -> tuple[str, FileRecord] | None:
    """The token file that holds all the parts, in order and alone, and so is the .bin already."""
    stretches = [part.stretches[key] for part in parts]
    ends = [store.header_bytes, *(stretch.so_far["size"] for stretch in stretches)]
    if len({stretch.file for stretch in stretches}) == 1 and [stretch.start for stretch in stretches] == ends[:-1]:
        return f"{store.folder}/{stretches[0].file}", stretches[-1].so_far
    return None
