"""One streaming pass from a bundle to shards, which can be resumed and shared out."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, count
from typing import Any, NamedTuple

from databundle.arrays.ids import PADDED, TRUNCATED
from databundle.base import storage
from databundle.base.addresses import redact
from databundle.base.errors import InputError, UnavailableError, UnsoundWorkError, UsageError
from databundle.base.terminal import log, progress_bar
from databundle.formats.megatron import MEGATRON
from databundle.formats.writer import Writer
from databundle.run.checkpoints import Checkpoints, finished_output, refuse_to_replace_others
from databundle.run.dropped import DroppedList, drops_of_bad
from databundle.run.finished_parts import count_key, list_bad_records, number_lines, plan_pairs
from databundle.run.job import Job
from databundle.run.parts import Parts
from databundle.run.publishing import publish
from databundle.run.runners import Runner, open_runner
from databundle.run.summary import BAD_RECORDS, Written
from databundle.store.commit import Sidecars, Staged, carry_through, journal_of
from databundle.store.dropped import DROPPED_LIST
from databundle.store.lease import WHOLE_RUN, TakenError, lease
from databundle.store.left_out import list_left_out
from databundle.store.manifest import Manifest, Places, new_manifest, output_places
from databundle.tables.bundle import DataBundle
from databundle.tokenizers.tokenizer import SPECIAL_STRINGS_FOUND


class _Share(NamedTuple):
    """A job array's member, or with no rank its last step."""

    rank: int | None
    world_size: int | None

    @property
    def name(self) -> str:
        """Names its lease and its token files. Another world size gives a rank other partitions, so other files."""
        return WHOLE_RUN if self.rank is None else f"rank{self.rank}of{self.world_size}"


def write_megatron(
    bundle: DataBundle,
    prefix: str | os.PathLike[str],
    *,
    fields: str | Sequence[str] | Mapping[str, str] | None = None,
    num_proc: int | None = None,
    overwrite: bool = False,
    run_id: str | None = None,
    executor: str = "local",
    ray_address: str | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    show_progress_bar: bool = True,
    command: Sequence[str] | None = None,
) -> Written | None:
    """Write `<prefix>[_<split>][_<shard>]_<key>_document.bin` and `.idx`, and the folder `<prefix>.meta`.

    `fields` defaults to the tokenized ones; a mapping goes from keys to fields. The same call resumes an interrupted
    run and leaves finished output alone, while a changed one needs `overwrite`. A bundle with a user's function or
    data in memory is always written afresh over the output of the same input and settings, unless
    `run_id` vouches that it is the same as last time.

    With `rank` and `world_size`, one share is done and None is returned; `world_size` alone then finishes the output.
    `command` is recorded in the manifest.
    """
    return write_shards(
        bundle,
        prefix,
        MEGATRON,
        fields=fields,
        num_proc=num_proc,
        overwrite=overwrite,
        run_id=run_id,
        executor=executor,
        ray_address=ray_address,
        rank=rank,
        world_size=world_size,
        show_progress_bar=show_progress_bar,
        command=command,
    )


def write_shards(
    bundle: DataBundle,
    prefix: str | os.PathLike[str],
    writer: Writer,
    *,
    fields: str | Sequence[str] | Mapping[str, str] | None = None,
    num_proc: int | None = None,
    overwrite: bool = False,
    run_id: str | None = None,
    executor: str = "local",
    ray_address: str | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    show_progress_bar: bool = True,
    command: Sequence[str] | None = None,
) -> Written | None:
    """`write_megatron` for any format in the catalog."""
    started, share = time.perf_counter(), _Share(rank, world_size)
    _check_options(executor, ray_address, share, num_proc)
    places = output_places(prefix)
    job = Job.of(bundle, fields, run_id, writer)
    if world_size and not job.run["repeatable"]:
        raise UsageError("The members of a job array cannot tell that they do the same work. Pass run_id=.")
    checkpoints = Checkpoints(places, job)
    with contextlib.ExitStack() as stack:
        try:
            check_lease = stack.enter_context(lease(places.meta, share.name))
        except UnavailableError as error:  # Finished output is recognised on storage that cannot be written, too.
            if overwrite or isinstance(error, TakenError) or not (done := finished_output(places, job, checksums=True)):
                raise
            return _left_alone(job, places, done, share)
        if rank is None:
            carry_through(places)
        elif storage.exists(journal_of(places)):
            raise InputError(f"{redact(places.prefix)} is being put in place. Run the --finish step again first.")
        # Work in hand shows that replacing the output has been asked for already.
        if not (overwrite or checkpoints.exist()) and (done := finished_output(places, job, checksums=rank is None)):
            return _left_alone(job, places, done, share)
        if not (overwrite or checkpoints.exist()):
            refuse_to_replace_others(places, job)
        checkpoints.open(overwrite=overwrite, shared=world_size is not None)
        with _cleaning_up(checkpoints, job, share), open_runner(executor, ray_address, num_proc, share.name) as runner:
            runner.check_access(checkpoints.marker, (file.name for origin in job.origins for file in origin.files))
            _decide(job, checkpoints, runner, show_progress_bar, check_lease)
            _write_parts(job, checkpoints, runner, share, show_progress_bar, check_lease)
            job.check_inputs()
            if rank is not None:
                return None
            manifest, staged, sidecars, warnings = _assemble(
                job, checkpoints, runner, places, command, show_progress_bar
            )
        check_lease()
        publish(places, manifest, staged, sidecars)
    _warn_of_special_strings(manifest)
    _warn_of_losses(manifest)
    for warning in warnings:
        log.warning("%s", warning)
    writer.warn_of_traps(places, manifest)
    return Written(places.prefix, manifest, time.perf_counter() - started)


def _left_alone(job: Job, places: Places, manifest: Manifest, share: _Share) -> Written | None:
    job.check_inputs()
    log.info("%s is finished and intact: nothing to do. --overwrite writes it again.", redact(places.prefix))
    if share.rank is not None:
        return None
    job.writer.check_settings(places, manifest, mend=True)
    return Written(places.prefix, manifest, None)


def _check_options(executor: str, ray_address: str | None, share: _Share, num_proc: int | None) -> None:
    if executor not in ("local", "ray"):
        raise UsageError(f"The executor is 'local' or 'ray', not {executor!r}.")
    if ray_address and executor != "ray":
        raise UsageError("--ray-address needs --executor ray.")
    if num_proc is not None and num_proc < 0:
        raise UsageError(f"--workers cannot be {num_proc}. Leave it out to use every core.")
    if share.world_size is None:
        if share.rank is not None:
            raise UsageError("--rank needs --world-size, the number of members in the job array.")
    elif executor == "ray":
        raise UsageError("Ray and a job array are two ways to share out the work. Drop --executor or --world-size.")
    elif not 0 <= (share.rank or 0) < share.world_size:
        raise UsageError(f"--rank counts from 0 and must be below --world-size, which is {share.world_size}.")


@contextlib.contextmanager
def _cleaning_up(checkpoints: Checkpoints, job: Job, share: _Share) -> Iterator[None]:
    """After a failure, keep the checkpoints only if they are sound and another attempt could use them."""
    try:
        yield
    except BaseException as error:
        useless = isinstance(error, UnsoundWorkError)
        with contextlib.suppress(UnavailableError):
            if share.rank is not None:
                pass  # Other members are at work in the same folder.
            elif not (job.run["repeatable"] and checkpoints.exist()) or useless:
                checkpoints.discard()
                if isinstance(error, KeyboardInterrupt):
                    log.info("There is no checkpoint to go on from, so the next run starts at the beginning.")
            else:
                storage.remove_folder(checkpoints.staging)
                log.info("The work so far is kept: the same command, without --overwrite, carries on from it.")
        raise


def _decide(job: Job, checkpoints: Checkpoints, runner: Runner, show: bool, check_lease: Callable[[], None]) -> None:
    """No member of a job array can wait for the others, so each does whatever it finds undone."""
    for number, decision in enumerate(job.decisions):
        with progress_bar(decision.stored_bytes, "scanning", show=show) as bar:
            runner.decide(decision, checkpoints.scan_folder(number), partial(_advance, bar, check_lease))


def _write_parts(
    job: Job, checkpoints: Checkpoints, runner: Runner, share: _Share, show: bool, check_lease: Callable[[], None]
) -> None:
    turns = count()
    for one_pass, parts in zip(job.passes, checkpoints.parts, strict=True):
        partitions = one_pass.flattened.partitions
        owners = [next(turns) % (share.world_size or 1) for _ in partitions]
        starts = parts.remaining(len(partitions))
        if share.world_size and share.rank is None and starts:
            missing = ", ".join(map(str, sorted({owners[number] for number in starts})))
            raise InputError(
                f"These ranks have not finished their share: {missing}. "
                "Run them (with --overwrite, if they find earlier output), then this step again."
            )
        own = {number for number, owner in enumerate(owners) if share.rank in (None, owner)}
        starts = {number: start for number, start in starts.items() if number in own}
        earlier = parts.read(None if share.rank is None else own)
        total, before = sum(partitions[n].stored_bytes for n in own), sum(part.stored_bytes for part in earlier)
        if earlier and not share.world_size:
            log.info("Resuming: %.0f%% of the input was done before.", 100 * before / max(total, 1))
        if starts:
            with progress_bar(total, "+".join(one_pass.splits), show=show, initial=before) as bar:
                advance = partial(_advance, bar, check_lease)
                runner.write_parts(parts, one_pass.flattened, len(job.run["keys"]), starts, earlier, advance)


def _advance(bar: Any, check_lease: Callable[[], None], stored_bytes: int) -> None:
    check_lease()
    bar.update(stored_bytes)


def _assemble(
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
    if bad and not any(each["written"] for each in counts.values()):
        place = bad[0].source.place(bad[0].line)
        raise UnsoundWorkError(f"No documents are left after skipping bad records. At {place}: {bad[0].detail}")
    job.check_counts(part.counts for its in parts for part in its)
    staged: list[Staged] = []
    storage.remove_folder(checkpoints.staging)
    drops = chain(drops_of_bad(bad), *map(Parts.drops, checkpoints.parts, parts))
    dropped = DroppedList(drops, counts, checkpoints.staging)
    dropped.refuse_if_filtered_away(counts)
    with progress_bar(None, "assembling", unit=" tokens", show=show) as bar:
        for one_pass, store, its_parts in zip(job.passes, checkpoints.parts, parts, strict=True):
            plans = plan_pairs(job, one_pass, store, its_parts, places, checkpoints.staging)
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
    return manifest, staged, {**sidecars, **listed}, dropped.warnings(staged)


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


def _warn_of_losses(manifest: Manifest) -> None:
    """An option that throws most of the input away is more often a mistake than a wish."""
    for key, counts in manifest["counts"].items():
        cut = counts["other"].get(TRUNCATED, 0)
        written = sum(pair["tokens"] - pair["padding"] for pair in manifest["pairs"] if pair["key"] == key)
        if cut > (kept := written - counts["other"].get(PADDED, 0)):
            log.warning(
                "--max-length cut off %s of the tokens of %r. To keep them all, use --split-docs or --pack instead.",
                _percentage(cut, cut + kept),
                key,
            )
        if (lost := sum(counts["dropped"].values())) > counts["written"]:
            reason = max(counts["dropped"], key=counts["dropped"].__getitem__)
            share = _percentage(lost, counts["records_read"])
            log.warning("%s of the records were dropped from %r. The main reason: %s.", share, key, reason)


def _percentage(part: int, whole: int) -> str:
    return f"{1000 * part // whole / 10}%"  # Rounded down, as 100.0% would mean all.


def _warn_of_special_strings(manifest: Manifest) -> None:
    pipes = [pipe for reading in manifest["run"]["readings"] for pipe in reading["pipes"]]
    found = sum(counts["other"].get(SPECIAL_STRINGS_FOUND, 0) for counts in manifest["counts"].values())
    if found and not any(pipe.get("arguments", {}).get("special_strings") == "text" for pipe in pipes):
        log.warning(
            "The text spells a special token %s time(s), and each became that token's id. "
            "--special-strings text encodes them as ordinary text.",
            f"{found:,}",
        )
