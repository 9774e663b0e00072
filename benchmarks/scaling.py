"""What decides the speed on a large machine or a cluster, and the races against another install."""

import contextlib
import filecmp
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import psutil
from bench import Bench, Program
from cases import ARRANGED, BEST_FIT, FAMILIES, case, ours, preprocess, script, streaming
from measure import CaseError, Command, measure, started
from slow_s3 import slow_s3

_KILLS = 50
_SHARDS = 1000
_FORKED_BYTES = 70_000_000  # Enough for the workers to be processes.
_DEADLOCK_SECONDS = 300


def _serial_share(bench: Bench, small: Path, large: Path, flags: Command, target: float) -> None:
    less, more = (ours(bench, source, *flags, name=source.name, output=source.name) for source in (small, large))
    bench.race(less, more)
    for program in (less, more):
        print(
            f"- CPU time on {program.name}: {program.cpu.parent:.2f} s in the parent, {program.cpu.tree:.2f} s in all"
        )
    if (added := more.cpu.tree - less.cpu.tree) <= 0:
        raise CaseError("The larger input took no more CPU time. Use a larger corpus.")
    bench.at_most(
        "The parent's share of the added CPU time", 100 * (more.cpu.parent - less.cpu.parent) / added, target, "%"
    )


@case
def serial_share(bench: Bench) -> None:
    """The parent's share of the CPU time that mix10.jsonl adds over mix.jsonl."""
    _serial_share(bench, bench.corpora.mix(), bench.corpora.mix10(), [], 3)


@case
def serial_share_gzip(bench: Bench) -> None:
    """The same from two to ten gzip copies of mix.jsonl."""
    _serial_share(bench, bench.corpora.gzip_copies(2), bench.corpora.gzip_copies(10), [], 3)


@case
def serial_share_arranged(bench: Bench) -> None:
    """The same as serial-share, with shuffle, best-fit and shards."""
    flags = ["--shuffle", "--seed", 1, *BEST_FIT, "--shard-size", "100M"]
    _serial_share(bench, bench.corpora.mix(), bench.corpora.mix10(), flags, 6)


def _both(bench: Bench, name: str, command: Callable[[object], Command]) -> tuple[Program, Program]:
    """A program in this install and in the baseline, which has a cache of its own."""
    cache = {"DATABUNDLE_CACHE": str(bench.work / "baseline-cache")}
    theirs = Program(f"{name}, baseline", command(bench.baseline_python()), name, environment=cache)
    return Program(name, command(sys.executable), name), theirs


def _both_preprocess(
    bench: Bench, name: str, source: Path, *flags: object, tokenizer: str = "20B"
) -> tuple[Program, Program]:
    tiny = [bench.corpora.three_lines(), *(flag for flag in flags if flag == "--ftfy")]
    for program in _both(bench, name, lambda python: preprocess(*tiny, tokenizer=tokenizer, python=python)):
        bench.warm_up(program)
    return _both(bench, name, lambda python: preprocess(source, *flags, tokenizer=tokenizer, python=python))


@case
def baseline_large_corpus(bench: Bench) -> None:
    """mix10.jsonl, against --baseline."""
    us, them = _both_preprocess(bench, "mix10.jsonl", bench.corpora.mix10())
    us.weigh = True
    bench.race(us, them)
    bench.at_least("Speed against the baseline", them.seconds / us.seconds, 1.2)
    bench.at_most("Memory", us.memory.total, 800, " MB")


@case
def baseline_smollm2(bench: Bench) -> None:
    """SmolLM2 on mix.jsonl, against --baseline."""
    us, them = _both_preprocess(bench, "SmolLM2", bench.corpora.mix(), tokenizer=FAMILIES["smollm2"])
    bench.race(us, them)
    bench.at_least("Speed against the baseline", them.seconds / us.seconds, 8)


@case
def against_baseline(bench: Bench) -> None:
    """A short version of each of our own programs, against --baseline. A tenth slower counts as noise."""
    corpora = bench.corpora
    runs = {
        "mix.jsonl": [corpora.mix()],
        "--ftfy": [corpora.start_of_mix(_FORKED_BYTES), "--ftfy"],
        "single.zip": [corpora.single()],
        "Parquet": [corpora.parquet()],
        ".jsonl.zst": [corpora.zstd()],
        "10,000 files": [corpora.mix_in_files(10_000)],
        "arranged": [corpora.mix(), *ARRANGED],
        "short documents": [corpora.one_line_documents(1_000_000)],
        "start-up": [corpora.three_lines()],
    }
    pairs = [_both_preprocess(bench, name, *arguments) for name, arguments in runs.items()]
    lines = corpora.one_line_documents(100_000)
    for name, *step in [("apply_field", "split", 0), ("vocabulary", "vocabulary", 0), ("num_proc=2", "heavy", 2)]:
        arguments = ("notebook", "databundle", *step, lines)
        pairs.append(_both(bench, name, lambda python, arguments=arguments: script(*arguments, python=python)))
    bench.race(*(program for pair in pairs for program in pair))
    for us, them in pairs:
        bench.at_least(f"Speed against the baseline, {us.name}", them.seconds / us.seconds, 0.9)


@case
def unique_words_race(bench: Bench) -> None:
    """200 MB of random words, against the streaming loop. unique-words weighs 1 GB of them."""
    source = bench.corpora.unique_words(200_000_000)
    us, loop = ours(bench, source), streaming(bench, source)
    bench.race(us, loop)
    bench.at_least("Speed against the streaming loop", loop.seconds / us.seconds, 1)


@case
def baseline_s3(bench: Bench) -> None:
    """1,000 shards put in place on an S3 server that delays each request by 10 ms, against --baseline."""
    line = json.dumps({"text": "x" * 9}) + "\n"
    source = bench.corpora.made("shards.jsonl", _SHARDS, lambda path, count: path.write_text(line * count))
    with tempfile.TemporaryDirectory(dir=bench.work) as scratch, slow_s3(delay=0.01) as server:
        local = Path(scratch)
        manifest = local / "out.meta/manifest.json"
        programs = _both(bench, "commit", lambda python: script("put_in_place", manifest, "s3://b/out", python=python))
        measure(preprocess(source, "--shard-size", 10, tokenizer="byte"), local, bench.environment, interval=60)
        files = {path: path.read_bytes() for end in ("bin", "idx", "parquet") for path in local.rglob(f"*.{end}")}
        wanted = {f"b/{path.relative_to(local)}": data for path, data in files.items()}

        def stage(_: Path) -> None:
            server.objects = {f"b/out.meta/work/staged/{path.name}": data for path, data in files.items()}

        def check(_: Path) -> None:
            left = [name for name in server.objects if "/work/" in name or name.endswith("/commit.json")]
            wrong = [name for name, data in wanted.items() if server.objects.get(name) != data]
            if faults := [*left, *wrong, *({"b/out.meta/manifest.json"} - server.objects.keys())]:
                raise CaseError(f"The output in the bucket is not finished. See {', '.join(faults[:3])}.")

        more = {"output": None, "prepare": stage, "check": check}
        us, them = (replace(each, environment={**each.environment, **server.environment}, **more) for each in programs)
        bench.race(us, them)
    bench.note("Shards", len(files) // 3, "")
    bench.at_least("Speed against the baseline", them.seconds / us.seconds, 10)


@case
def many_workers(bench: Bench) -> None:
    """--workers 32 against the default on mix10.jsonl, plain and arranged: the same bytes, and no deadlock."""
    for flags in ([], ARRANGED):
        usual = ours(bench, bench.corpora.mix10(), *flags)
        many = Program("--workers 32", ["timeout", "-s", "KILL", _DEADLOCK_SECONDS, *usual.command, "--workers", 32])
        replace(bench, repeats=1).race(usual, many)


@case
def kills(bench: Bench) -> None:
    """50 SIGKILLs of the parent or a worker at random moments, plain and arranged. Each rerun gives the same bytes."""
    source = replace(bench.corpora, scale=1).start_of_mix(_FORKED_BYTES)
    environment = {**bench.environment, "DATABUNDLE_BATCH_BYTES": str(1 << 19)}
    arranged = ["--shuffle", "--seed", 1, *BEST_FIT, "--shard-size", "2M"]
    commands = [ours(bench, source, "--workers", 2, *flags).command for flags in ([], arranged)]
    count, chance, tally = max(4, round(_KILLS * bench.corpora.scale)), random.Random(0), Counter[str]()
    with tempfile.TemporaryDirectory(dir=bench.work) as scratch:
        references = [Path(tempfile.mkdtemp(dir=scratch)) for _ in commands]
        spans = [_working_seconds(*each, environment) for each in zip(commands, references, strict=True)]
        for _ in range(4 * count):  # A kill may come too late to hit anything.
            victim, which = ("parent", "worker")[tally.total() % 2], tally.total() // 2 % 2
            with tempfile.TemporaryDirectory(dir=scratch) as name:
                folder, command, delay = Path(name), commands[which], chance.uniform(0, spans[which])
                with started(
                    command, environment, cwd=folder, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
                ) as run:
                    if not _kill(run, folder, victim, delay):
                        continue
                    # The rerun starts beside whatever the kill has left alive.
                    measure(["timeout", "-s", "KILL", _DEADLOCK_SECONDS, *command], folder, environment, interval=60)
                if not _same_output(folder, references[which]):
                    raise CaseError(f"The output differs after a kill of a {victim} at {delay:.2f} s of {command}.")
            tally[victim] += 1
            if tally.total() == count:
                print(f"\n- Equal output after {tally['parent']} kills of the parent and {tally['worker']} of a worker")
                return
    raise CaseError(f"Only {tally.total()} kills hit a process. Are the workers processes?")


def _await_work(run: subprocess.Popen[str], folder: Path) -> None:
    """Until then the run only imports, and a kill would prove nothing."""
    while run.poll() is None and not (folder / "out.meta").exists():
        time.sleep(0.002)


def _working_seconds(command: Command, folder: Path, environment: dict[str, str]) -> float:
    with started(command, environment, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
        _await_work(run, folder)
        start = time.perf_counter()
        if run.wait():
            raise CaseError(f"{command} ended with status {run.returncode}.")
        return time.perf_counter() - start


def _kill(run: subprocess.Popen[str], folder: Path, victim: str, delay: float) -> bool:
    """Whether a living process was killed. The run has ended on return."""
    _await_work(run, folder)
    time.sleep(delay)
    hit = False
    if victim == "parent":
        run.kill()
    while victim == "worker" and not hit and run.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            if workers := [
                each for each in psutil.Process(run.pid).children() if each.status() != psutil.STATUS_ZOMBIE
            ]:
                random.choice(workers).kill()
                hit = True
        time.sleep(0.002)
    try:
        return run.wait(_DEADLOCK_SECONDS) < 0 or hit
    except subprocess.TimeoutExpired:
        raise CaseError("The run hangs after the kill of a worker.") from None


def _same_output(one: Path, other: Path) -> bool:
    def names(folder: Path) -> set[Path]:
        return {path.relative_to(folder) for end in ("bin", "idx", "parquet") for path in folder.rglob(f"*.{end}")}

    return names(one) == names(other) and all(filecmp.cmp(one / name, other / name, False) for name in names(one))
