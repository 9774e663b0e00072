"""One streaming pass from a bundle to shards, which can be resumed and shared out."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from databundle.base import storage
from databundle.base.addresses import redact
from databundle.base.errors import InputError, UnavailableError, UnsoundWorkError, UsageError
from databundle.base.terminal import counted, log, progress_bar
from databundle.formats.catalog import WRITERS
from databundle.run.appending import appended
from databundle.run.checkpoints import Checkpoints, refuse_to_replace_others, work_left
from databundle.run.continuing import continued_at
from databundle.run.finishing import finish, warn_of_losses, warn_of_special_strings
from databundle.run.job import Job
from databundle.run.publishing import publish
from databundle.run.runners import Runner, open_runner
from databundle.run.summary import Written
from databundle.store.commit import carry_through, journal_of
from databundle.store.lease import WHOLE_RUN, TakenError, lease
from databundle.store.manifest import USUAL_FORMAT, Manifest, Places, output_places
from databundle.tables.bundle import DataBundle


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
    incremental: bool = False,
    run_id: str | None = None,
    executor: str = "local",
    ray_address: str | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    show_progress_bar: bool = True,
    command: Sequence[str] | None = None,
) -> Written | None:
    """`write` in the format "megatron": `<prefix>[_<split>][_<shard>]_<key>_document.bin` and `.idx`."""
    return write(
        bundle,
        prefix,
        fields=fields,
        num_proc=num_proc,
        overwrite=overwrite,
        incremental=incremental,
        run_id=run_id,
        executor=executor,
        ray_address=ray_address,
        rank=rank,
        world_size=world_size,
        show_progress_bar=show_progress_bar,
        command=command,
    )


def write(
    bundle: DataBundle,
    prefix: str | os.PathLike[str],
    format: str = USUAL_FORMAT,
    *,
    fields: str | Sequence[str] | Mapping[str, str] | None = None,
    columns: str | Sequence[str] = (),
    num_proc: int | None = None,
    overwrite: bool = False,
    incremental: bool = False,
    run_id: str | None = None,
    executor: str = "local",
    ray_address: str | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    show_progress_bar: bool = True,
    command: Sequence[str] | None = None,
) -> Written | None:
    """Write a bundle for a trainer: files whose names begin with `prefix`, and the folder `<prefix>.meta`.

    `format` is "megatron", "parquet", "jsonl", "nanogpt", "llmc", "olmo" or "nanotron". Parquet and JSON Lines also
    hold the per-token fields and any further `columns`; where nothing is tokenized, they hold the text.

    `fields` defaults to the tokenized ones; a mapping goes from keys to fields. The same call resumes an interrupted
    run and leaves finished output alone, while a changed one needs `overwrite`. A bundle with a user's function or
    data in memory is always written afresh over the output of the same input and settings, unless
    `run_id` vouches that it is the same as last time.

    With `incremental`, the files that the input has gained are added to finished output, as new shards.

    With `rank` and `world_size`, one share is done and None is returned; `world_size` alone then finishes the output.
    `command` is recorded in the manifest.
    """
    started, share = time.perf_counter(), _Share(rank, world_size)
    _check_options(executor, ray_address, share, num_proc)
    if format not in WRITERS:
        raise UsageError(f"The output format is one of {', '.join(WRITERS)}, not {format!r}.")
    places, writer = output_places(prefix), WRITERS[format]
    bundle = continued_at(places, bundle, overwrite=overwrite, shared=world_size is not None)
    job = whole = Job.of(bundle, fields, [columns] if isinstance(columns, str) else columns, run_id, writer)
    writer.check_run(job.run, incremental=incremental)
    _refuse_going_against_itself(places, job)
    if world_size and not job.run["repeatable"]:
        raise UsageError("The members of a job array cannot tell that they do the same work. Pass run_id=.")
    checkpoints = Checkpoints(places, job)
    with contextlib.ExitStack() as stack:
        try:
            check_lease = stack.enter_context(lease(places.meta, share.name))
        except UnavailableError as error:  # Finished output is recognised on storage that cannot be written, too.
            if overwrite or isinstance(error, TakenError):
                raise
            if isinstance(left := work_left(places, job, incremental=incremental, checksums=True), Job):
                raise
            return _left_alone(job, places, left, share)
        if rank is None:
            carry_through(places)
        elif storage.exists(journal_of(places)):
            raise InputError(f"{redact(places.prefix)} is being put in place. Run the --finish step again first.")
        writer.check_place(places, job.run)
        # Work in hand shows that replacing the output has been asked for already.
        if not (overwrite or checkpoints.exist()):
            left = work_left(places, job, incremental=incremental, checksums=rank is None)
            if not isinstance(left, Job):
                return _left_alone(job, places, left, share)
            job, checkpoints = left, Checkpoints(places, left) if left.grows else checkpoints
            refuse_to_replace_others(places, job)
        checkpoints.open(overwrite=overwrite, shared=world_size is not None)
        with _cleaning_up(checkpoints, job, share), open_runner(executor, ray_address, num_proc, share.name) as runner:
            runner.check_access(checkpoints.marker, (file.name for origin in job.origins for file in origin.files))
            _decide(job, places, checkpoints, runner, show_progress_bar, check_lease)
            _write_parts(job, checkpoints, runner, share, show_progress_bar, check_lease)
            job.check_inputs()
            if rank is not None:
                return None
            manifest, staged, sidecars, warnings = finish(job, checkpoints, runner, places, command, show_progress_bar)
            if job.grows:
                manifest, sidecars = appended(places, job.grows, manifest, sidecars, whole.run, checkpoints.staging)
        check_lease()
        publish(places, manifest, staged, sidecars)
    if job.grows:
        _tell_growth(job, job.grows, manifest)
    warn_of_special_strings(manifest)
    warn_of_losses(manifest)
    for warning in warnings:
        log.warning("%s", warning)
    writer.warn_of_traps(places, manifest)
    return Written(places.prefix, manifest, time.perf_counter() - started)


def _tell_growth(job: Job, before: Manifest, now: Manifest) -> None:
    key = next(iter(job.run["keys"]))
    read, written = (now["counts"][key][what] - before["counts"][key][what] for what in ("records_read", "written"))
    files = counted(sum(len(reading["inputs"]) for reading in job.run["readings"]), "new file")
    shards = counted(len(now["pairs"]) - len(before["pairs"]), "new shard")
    log.info("Added %s of the %s in %s, as %s.", f"{written:,}", counted(read, "record"), files, shards)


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


def _refuse_going_against_itself(places: Places, job: Job) -> None:
    steps = (step for recipe in job.recipes.values() for step in recipe.history())
    if any(redact(places.prefix) in step.get("arguments", {}).get("against", ()) for step in steps):
        raise UsageError(
            f"{redact(places.prefix)} cannot be written and also be the run for --dedup-against. "
            "Choose another --output-prefix, or add to that run with --incremental alone."
        )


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


def _decide(
    job: Job, places: Places, checkpoints: Checkpoints, runner: Runner, show: bool, check_lease: Callable[[], None]
) -> None:
    """No member of a job array can wait for the others, so each does whatever it finds undone."""
    for number, decision in enumerate(job.decisions):  # Damage is refused before any work.
        if job.grows:
            decision.against(places.files(job.grows), number)
        runner.check_earlier_keys(decision, checkpoints.scan_folder(number))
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
                runner.write_parts(parts, one_pass.flattened, len(job.streams), starts, earlier, advance)


def _advance(bar: Any, check_lease: Callable[[], None], stored_bytes: int) -> None:
    check_lease()
    bar.update(stored_bytes)
