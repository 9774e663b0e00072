"""Deduplication and growth: what they cost, and how they grow."""

import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench import Bench, Program
from cases import case, ours, peer, preprocess, start_up
from environments import python_with

_METHODS = ("exact", "near", "lines")
_MEMORY = 1200


def _with(bench: Bench, source: Path, method: str) -> Program:
    bench.warm_up(ours(bench, bench.corpora.three_lines(), "--dedup", method, output=None))
    return ours(bench, source, "--dedup", method, name=f"{source.name} --dedup {method}", output=None)


def _against_plain(bench: Bench, source: Path, limits: dict[str, float]) -> None:
    plain, programs = ours(bench, source), {method: _with(bench, source, method) for method in _METHODS}
    replace(bench, weighs_timed_runs=True).race(plain, *programs.values())
    for method, program in programs.items():
        what, ratio = f"Time of {method} against the plain run", program.seconds / plain.seconds
        bench.at_most(what, ratio, limits[method]) if method in limits else bench.note(what, ratio)
        bench.at_most(f"Memory of {method}", program.memory.total, _MEMORY, " MB")
        counts = program.manifest["counts"]["text"]
        bench.note(f"Dropped by {method}", 100 * (1 - counts["written"] / counts["records_read"]), "%")


@case
def dedup_large_corpus(bench: Bench) -> None:
    """mix10.jsonl with each method, against the plain run."""
    _against_plain(bench, bench.corpora.mix10(), {"exact": 1.3, "near": 3})


@case
def dedup_few_duplicates(bench: Bench) -> None:
    """As much text with few duplicates, with each method, against the plain run."""
    _against_plain(bench, bench.corpora.mix_reworded(10), {})


@case
def dedup_short_documents(bench: Bench) -> None:
    """10 million documents of one line with each method, against the first fifth of them."""
    for method in _METHODS:
        small, large = (_with(bench, bench.corpora.one_line_documents(n), method) for n in (2_000_000, 10_000_000))
        replace(bench, repeats=1, weighs_timed_runs=True).race(small, large)
        bench.at_most(f"Time of {method} for five times the documents", large.seconds / small.seconds, 6)
        bench.at_most(f"Memory of {method}", large.memory.total, _MEMORY, " MB")


@case
def dedup_against_datatrove(bench: Bench) -> None:
    """From text to shards without near duplicates, against datatrove's four MinHash steps and its tokenizer."""
    python = python_with("datatrove-minhash", bench.work)
    for source in (bench.corpora.mix(), bench.corpora.mix_reworded(4)):  # Start-up is half of our time on the first.
        us = _with(bench, source, "near")
        them = Program("datatrove", peer("datatrove_minhash", source, python=python), None)
        bench.race(us, them)
        bench.at_least(f"Speed against datatrove on {source.name}", them.seconds / us.seconds, 50)


@case
def incremental(bench: Bench) -> None:
    """One more file after a run on a hundred, 1.18 GB in all, against a full run."""
    *old, new = sorted(bench.corpora.reworded_in_files(101).iterdir())

    def link(folder: Path, files: list[Path]) -> None:
        (folder / "corpus").mkdir(exist_ok=True)
        for file in files:
            (folder / "corpus" / file.name).symlink_to(file)

    def finish_and_add(command: list[object], folder: Path) -> None:
        link(folder, old)
        subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, check=True)
        link(folder, [new])

    for flags in ([], ["--dedup", "near"]):
        command, label = preprocess(Path("corpus"), "--incremental", *flags), " ".join(flags) or "no option"
        least = replace(start_up(bench), command=preprocess(bench.corpora.three_lines(), *flags))
        full = Program(f"full run, {label}", command, None, prepare=partial(link, files=[*old, new]))
        grown = Program(f"one more file, {label}", command, None, prepare=partial(finish_and_add, command))
        bench.warm_up(least)
        bench.race(least, full, grown)
        share = (grown.seconds - least.seconds) / (full.seconds - least.seconds)
        bench.at_most(f"Time against the full run with {label}, both less start-up", share, 0.1)
