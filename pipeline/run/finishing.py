"""From a run's complete checkpoints to its staged shards, its manifest and its warnings."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import chain

import pyarrow as pa

from databundle.arrays.ids import PADDED, TRUNCATED
from databundle.base import storage
from databundle.base.addresses import redact
from databundle.base.errors import InputError, UnavailableError, UnsoundWorkError, UsageError
from databundle.base.terminal import counted, log, progress_bar
from databundle.formats.rows import RowWriter
from databundle.run.appending import summed
from databundle.run.checkpoints import Checkpoints
from databundle.run.column_types import schema_of_rows
from databundle.run.dropped import DroppedList, drops_of_bad
from databundle.run.finished_parts import count_columns, count_key, list_bad_records, number_lines, plan_pairs
from databundle.run.job import Job
from databundle.run.parts import Part, Parts
from databundle.run.runners import Runner
from databundle.run.summary import BAD_RECORDS
from databundle.store.commit import Sidecars, Staged, StagedFile
from databundle.store.conversations import LEFT_OUT, NO_END_LEARNED, leading_keys
from databundle.store.dropped import DROPPED_LIST
from databundle.store.left_out import list_left_out
from databundle.store.manifest import Manifest, Places, new_manifest
from databundle.tokenizers.tokenizer import SPECIAL_STRINGS_FOUND


def finish(
    job: Job, checkpoints: Checkpoints, runner: Runner, places: Places, command: Sequence[str] | None, show: bool
) -> tuple[Manifest, list[Staged], Sidecars, list[str]]:
    parts = [store.read() for store in checkpoints.parts]
    bad = [record for each, its in zip(job.passes, parts, strict=True) for record in number_lines(each, its)]
    if any(
        store.remaining(len(each.flattened.partitions))
        for each, store in zip(job.passes, checkpoints.parts, strict=True)
    ):
        raise UnavailableError(f"Checkpoints have gone from {redact(checkpoints.folder)}. Run the same command again.")
    counts = {key: count_key(job, parts, described["field"]) for key, described in job.run["keys"].items()}
    next(iter(counts.values()))["other"] |= count_columns(job, parts)
    totals = summed(job.grows["counts"], counts) if job.grows else counts
    if bad and not any(each["written"] for each in totals.values()):
        place = bad[0].source.place(bad[0].line)
        raise UnsoundWorkError(f"No documents are left after skipping bad records. At {place}: {bad[0].detail}")
    if not job.grows:  # What only the whole input can show, the first run has shown.
        job.check_counts(part.counts for its in parts for part in its)
    staged: list[Staged] = []
    storage.remove_folder(checkpoints.staging)
    drops = chain(drops_of_bad(bad), *map(Parts.drops, checkpoints.parts, parts))
    dropped = DroppedList(drops, counts, checkpoints.staging)
    dropped.refuse_if_filtered_away(totals)
    schema = _schema(job, parts, places)
    with progress_bar(None, "assembling", unit=" tokens", show=show) as bar:
        for one_pass, store, its_parts in zip(job.passes, checkpoints.parts, parts, strict=True):
            plans = plan_pairs(job, one_pass, store, its_parts, places, checkpoints.staging, schema)
            sharded = all(recipe.shard_size for recipe in one_pass.splits.values())
            with _sparing_other_passes(job, store):
                for each in runner.assemble(plans, one_pass.flattened.stored_bytes, sharded=sharded):
                    staged.append(each)
                    bar.update(each.pair["tokens"])
    pairs = [each.pair for each in staged]
    if len({pair["name"] for pair in pairs}) < len(pairs):
        raise UsageError("Two splits and keys give the same file name. Rename one of them.")
    sidecars = job.sidecars | ({BAD_RECORDS: list_bad_records(bad)} if bad else {})
    manifest = new_manifest(job.run, counts, pairs, command)
    if left_out := list_left_out(job.origins):
        manifest["left_out"] = left_out
    if dropped.losses:
        manifest["dropped"] = dropped.losses
    listed = {DROPPED_LIST: dropped.file} if dropped.file else {}
    return manifest, staged, {**sidecars, **listed, **_stored_keys(job)}, dropped.warnings(staged, places.prefix)


def _schema(job: Job, parts: Sequence[Sequence[Part]], places: Places) -> pa.Schema | None:
    """Of the rows, for a format that has them."""
    if not isinstance(writer := job.writer, RowWriter):
        return None
    earlier = writer.stored_schema(places.pair(job.grows["pairs"][0]["name"])) if job.grows else None
    schema = schema_of_rows(job.run["columns"], (part.counts for its in parts for part in its), earlier)
    writer.warn_of_types(schema)
    return schema


def _stored_keys(job: Job) -> dict[str, StagedFile]:
    growth = len(job.grows.get("growths", [])) + 1 if job.grows else 0
    return {
        name: StagedFile(*file)
        for number, decision in enumerate(job.decisions)
        for name, file in decision.stored_keys(growth, number).items()
    }


@contextlib.contextmanager
def _sparing_other_passes(job: Job, parts: Parts) -> Iterator[None]:
    """A split that turns out empty costs only its own checkpoints."""
    try:
        yield
    except UnsoundWorkError as error:
        if len(job.passes) == 1 or job.decisions:
            raise
        storage.remove_folder(parts.folder)
        raise InputError(*error.args) from None


def warn_of_losses(manifest: Manifest) -> None:
    """An option that throws most of the input away is more often a mistake than a wish."""
    for key in leading_keys(manifest["run"]):
        counts, is_chat = manifest["counts"][key], "train_on" in manifest["run"]["keys"][key]
        if omitted := [f"{what}: {count:,}" for what, count in counts["other"].items() if what.endswith(LEFT_OUT)]:
            log.warning("Not all is rendered (%s). To keep it, choose another --chat-template.", "; ".join(omitted))
        if endless := counts["other"].get(NO_END_LEARNED):
            log.warning(
                "The chat template ends the answers of %s with no special token, so a model may not learn to stop. "
                "Check that the template suits the tokenizer, or pass --append-eod.",
                counted(endless, "conversation"),
            )
        cut = counts["other"].get(TRUNCATED, 0)
        written = sum(pair["tokens"] - pair["padding"] for pair in manifest["pairs"] if pair["key"] == key)
        if cut > (kept := written - counts["other"].get(PADDED, 0)):
            remedy = "raise it" if is_chat else "use --split-docs or --pack instead"
            log.warning(
                f"--max-length cut off %s of the tokens of %r. To keep them all, {remedy}.",
                _percentage(cut, cut + kept),
                key,
            )
        if (lost := sum(counts["dropped"].values())) > counts["written"]:
            reason = max(counts["dropped"], key=counts["dropped"].__getitem__)
            share = _percentage(lost, counts["records_read"])
            log.warning("%s of the records were dropped from %r. The main reason: %s.", share, key, reason)


def _percentage(part: int, whole: int) -> str:
    return f"{1000 * part // whole / 10}%"  # Rounded down, as 100.0% would mean all.


def warn_of_special_strings(manifest: Manifest) -> None:
    pipes = [pipe for reading in manifest["run"]["readings"] for pipe in reading["pipes"]]
    counts = [count for each in manifest["counts"].values() for count in each["other"].items()]
    found = sum(number for what, number in counts if what.startswith(SPECIAL_STRINGS_FOUND))
    if found and not any(pipe.get("arguments", {}).get("special_strings") == "text" for pipe in pipes):
        log.warning(
            "The text spells a special token %s time(s), and each became that token's id. "
            "--special-strings text encodes them as ordinary text.",
            f"{found:,}",
        )
