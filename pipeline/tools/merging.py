"""merge: several runs joined, as if one run had read all their documents."""

import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import Source
from databundle.arrays.labels import LEARNED
from databundle.base import storage
from databundle.base.addresses import redact
from databundle.base.errors import InputError, UsageError
from databundle.base.terminal import log, progress_bar
from databundle.formats.megatron import MEGATRON
from databundle.formats.shard import ENTRIES
from databundle.layout.spans import Opens, id_sums, make_spans
from databundle.run.assembly import Label, PairWriter
from databundle.run.keys import undescribed_key
from databundle.run.publishing import publish
from databundle.run.summary import BAD_RECORDS, Written
from databundle.store.commit import Staged, carry_through, work_folder
from databundle.store.conversations import needs_labels
from databundle.store.dropped import DROPPED_LIST
from databundle.store.lease import lease
from databundle.store.manifest import NO_PROMISES, KeyCounts, Places, Promises, Run, new_manifest, output_places
from databundle.store.provenance import provenance_of
from databundle.tools import pair_checks
from databundle.tools.dropped import merge_dropped
from databundle.tools.stored_run import Prefix, StoredPair, StoredRun, require_one_vocabulary

Member = tuple[StoredRun, StoredPair]


def merge(
    prefixes: Sequence[Prefix], output_prefix: Prefix, *, overwrite: bool = False, command: Sequence[str] | None = None
) -> Written:
    """Join runs or pairs, in the order given, into one pair for each split and key."""
    started, places = time.perf_counter(), output_places(output_prefix)
    if isinstance(prefixes, str | os.PathLike) or not prefixes:
        raise UsageError("Give a list of the prefixes to merge.")
    runs = [StoredRun.open(prefix) for prefix in prefixes]
    _require_labels_alike(runs)
    groups = _group(runs)
    keys = {key: [m for (_, its), group in groups.items() if its == key for m in group] for _, key in groups}
    for members in keys.values():
        require_one_vocabulary(members, "merge")
    several = len({split for split, _ in groups}) > 1
    labels = []
    for (split, key), group in groups.items():
        first = group[0][1]
        name = MEGATRON.shard_name(places.stem, split if several else None, None, key, first.level)
        labels.append(Label(name, split, key, first.dataset.dtype, _promises(group), MEGATRON))
    with lease(places.meta) as check_lease:
        carry_through(places)
        taken = [places.manifest, *(places.pair(label.name) + ".idx" for label in labels)]
        if not overwrite and (any(map(storage.exists, taken)) or storage.names_in(work_folder(places))):
            raise InputError(f"{redact(places.prefix)} holds output already. Pass --overwrite to replace it.")
        try:
            staged = [_join(places, label, groups[label.split, label.key]) for label in labels]
            losses, listed = merge_dropped(runs, work_folder(places))
        except BaseException:
            storage.remove_folder(work_folder(places))
            raise
        run, sidecars = _describe(runs, keys)
        counts = {key: _count(members) for key, members in keys.items()}
        manifest = new_manifest(run, counts, [each.pair for each in staged], command)
        if losses:
            manifest["dropped"] = losses
        check_lease()
        publish(places, manifest, staged, {**sidecars, **({DROPPED_LIST: listed} if listed else {})})
    MEGATRON.warn_of_traps(places, manifest)
    return Written(places.prefix, manifest, time.perf_counter() - started)


def _require_labels_alike(runs: Sequence[StoredRun]) -> None:
    """Or the joined labels would not go token by token with the joined ids."""
    labelled = {len(run.without_labels().pairs) < len(run.pairs): redact(run.places.prefix) for run in runs}
    if len(labelled) > 1:
        raise InputError(
            f"Cannot merge {labelled[True]}, which has labels, with {labelled[False]}, which has none. "
            "`databundle blend` can mix them."
        )


def _group(runs: Sequence[StoredRun]) -> dict[tuple[str, str], list[Member]]:
    # Pairs that were named one by one are meant to be joined, whatever they were called.
    singly = all(len({(pair.split, pair.key) for pair in run.pairs}) == 1 for run in runs)
    groups: dict[tuple[str, str], list[Member]] = {}
    for run in runs:
        for pair in run.pairs:
            named = runs[0].pairs[0] if singly else pair
            groups.setdefault((named.split, named.key), []).append((run, pair))
    return groups


def _promises(members: Sequence[Member]) -> Promises:
    promises = [pair.record["promises"] if pair.record else NO_PROMISES for _, pair in members]
    if all(each == promises[0] for each in promises):
        return promises[0]
    log.warning("These shards differ in their EOD, padding or packing, or lack a manifest; the result promises none.")
    return NO_PROMISES


def _join(places: Places, label: Label, members: Sequence[Member]) -> Staged:
    total = sum(pair.dataset.num_tokens for _, pair in members) * label.dtype.itemsize
    with PairWriter(work_folder(places), label) as writer, progress_bar(total, label.name) as bar:
        for run, pair in members:
            dataset, first = pair.indexed, writer.documents
            pair.check_structure()
            if pair.record:  # Or damage would gain a fresh checksum.
                for address, record in run.places.files_of(pair.record).items():
                    pair_checks.check_file(address, record)
            for block in storage.blocks(pair.address + ".bin"):
                writer.add_ids(block)
                bar.update(len(block))
            for start in range(0, dataset.num_documents, ENTRIES):
                edges = dataset.document_indices[start : start + ENTRIES + 1]
                padding = pair.record["padding"] if pair.record and not start else 0
                writer.add_index(dataset.sequence_lengths[edges[0] : edges[-1]], edges[:-1] - edges[0], padding)
            for rows in pair.provenance() if pair.record else _own_provenance(pair):
                writer.add_provenance(rows, first)
        return writer.finish()


def _own_provenance(pair: StoredPair) -> Iterator[pa.RecordBatch]:
    """For a pair from elsewhere, the source is the pair itself."""
    for first, edges in pair_checks.document_batches(pair.dataset):
        lengths = np.diff(edges)
        numbers = first + np.arange(len(lengths))
        sums = id_sums(pair.dataset.tokens(int(edges[0]), int(edges[-1])), lengths)
        spans = make_spans(len(lengths), length=lengths, line=numbers + 1, id_sum=sums, opens=Opens.DOCUMENT, last=True)
        rows = provenance_of(spans, {0: Source(redact(pair.address) + ".bin", unit="row").key})
        yield rows.set_column(0, "document", pa.array(numbers))


def _describe(runs: Sequence[StoredRun], keys: dict[str, list[Member]]) -> tuple[Run, dict[str, bytes]]:
    manifests = [run.manifest for run in runs if run.manifest]
    readings = [reading for manifest in manifests for reading in manifest["run"]["readings"]]
    merged: Run = {"repeatable": False, "run_id": None, "keys": {}, "readings": readings}
    sidecars: dict[str, bytes] = {}
    for key, members in keys.items():
        described = [run.described(pair.key) for run, pair in members]
        if described[0] and all(each and each["fingerprint"] for each in described):
            merged["keys"][key] = next((each for each in described if each and needs_labels(each)), described[0])
            name = str(described[0]["vocabulary_file"])
            sidecars[name] = storage.read(members[0][0].places.sidecar(name))
        elif described[0] and all(each and "follows" in each for each in described):
            merged["keys"][key] = described[0]
        else:
            log.warning("Without a manifest that names it, the tokenizer of some shards cannot be compared.")
            merged["keys"][key] = undescribed_key("input_ids", members[0][1].dataset.dtype.name)
            merged["keys"][key]["level"] = members[0][1].level
    lists = [run for run in runs if run.is_whole and run.manifest and BAD_RECORDS in run.manifest["sidecars"]]
    if lists:
        sidecars[BAD_RECORDS] = b"".join(storage.read(run.places.sidecar(BAD_RECORDS)) for run in lists)
    return merged, sidecars


def _count(members: Sequence[Member]) -> KeyCounts:
    """A whole run brings its own counts; of a lone pair, only its documents are known."""
    whole = {id(run): run.manifest["counts"][pair.key] for run, pair in members if run.is_whole and run.manifest}
    lone = sum(pair.dataset.num_documents for run, pair in members if not run.is_whole)
    other = sum((Counter(counts["other"]) for counts in whole.values()), Counter[str]())
    if lone:  # It would be given as a share of all the tokens.
        del other[LEARNED]
    return {
        "records_read": lone + sum(counts["records_read"] for counts in whole.values()),
        "written": lone + sum(counts["written"] for counts in whole.values()),
        "dropped": dict(sum((Counter(counts["dropped"]) for counts in whole.values()), Counter())),
        "other": dict(other),
    }
