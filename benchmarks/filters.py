"""The filters: their speed, how far they agree with datatrove's, and how they grow."""

import json
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path

from bench import Bench, Program
from cases import case, ours, script
from environments import python_with
from measure import measure

_ALL_FOUR = ["--filter", "gopher-repetition", "gopher-quality", "c4:filter_no_terminal_punct=false", "fineweb"]
_EVERY_FLAG = [*_ALL_FOUR, "--keep-languages", "en", "--mask-pii", "--min-length", 2]
# No rule drops a document here, so each has to read all of it.
_LENIENT = [
    "--filter",
    "gopher-repetition:dup_line_frac=0,dup_para_frac=0,dup_line_char_frac=0,dup_para_char_frac=0,"
    "top_n_grams=(2,9),(3,9),(4,9),dup_n_grams=(5,1),(10,1)",
    "gopher-quality:min_doc_words=0,max_doc_words=0,min_avg_word_length=0,max_avg_word_length=0,"
    "max_symbol_word_ratio=0,max_non_alpha_words_ratio=0,min_stop_words=0",
    "c4:filter_no_terminal_punct=false,filter_curly_bracket=false,filter_lorem_ipsum=false,"
    "max_word_length=-1,min_words_per_line=1,min_num_sentences=-1",
    "fineweb:line_punct_thr=0,short_line_thr=1,char_duplicates_ratio=1,new_line_ratio=1",
    "--mask-pii",
]


def _sample(bench: Bench) -> Path:
    """About 2 MB of documents from all over the mix."""

    def build(path: Path, size: int) -> None:
        mix = bench.corpora.mix()
        path.write_bytes(b"".join(mix.read_bytes().splitlines(True)[:: max(1, mix.stat().st_size // size)]))

    return bench.corpora.made("sample.jsonl", 2_000_000, build)


def _both(bench: Bench) -> tuple[Program, Program]:
    source, python = _sample(bench), python_with("datatrove", bench.work)
    subprocess.run([python, "-m", "pip", "install", "-qq", "spacy>=3.8,<4", "regex"], check=True, stdout=sys.stderr)
    us = Program("databundle", script("quality_filters", "databundle", source), None)
    return us, Program("datatrove", script("quality_filters", "datatrove", source, python=python), None)


@case
def filters_one_core(bench: Bench) -> None:
    """The four rule sets on 2 MB of mix.jsonl in memory, against datatrove's with its default splitter."""
    us, them = _both(bench)
    bench.race(us, them)
    bench.at_least("Speed against datatrove", them.seconds / us.seconds, 100)


@case
def filters_agreement(bench: Bench) -> None:
    """How often a verdict is that of datatrove with its default splitter, on 2 MB of mix.jsonl."""
    found = []
    for program in _both(bench):
        with tempfile.TemporaryDirectory(dir=bench.work) as folder:
            measure([*program.command, "--verdicts", "verdicts.json"], Path(folder), bench.environment, interval=60)
            found.append(json.loads(Path(folder, "verdicts.json").read_text()))
    print("\n| Rule set | Documents | Same verdict | Same reason too |\n|---|--:|--:|--:|")
    for name, reasons in found[0].items():
        pairs = list(zip(reasons, found[1][name], strict=True))
        verdict = sum(bool(one) == bool(other) for one, other in pairs) / len(pairs)
        reason = sum(one == other for one, other in pairs) / len(pairs)
        print(f"| {name} | {len(pairs):,} | {verdict:.1%} | {reason:.1%} |")


@case
def filters_large_corpus(bench: Bench) -> None:
    """mix10.jsonl with the four rule sets, against the plain run."""
    source = bench.corpora.mix10()
    bench.warm_up(ours(bench, _sample(bench), *_ALL_FOUR))
    plain, filtered = ours(bench, source), ours(bench, source, *_ALL_FOUR, name="--filter", output="kept", weigh=True)
    bench.race(plain, filtered)
    bench.at_most("Time against the plain run", filtered.seconds / plain.seconds, 3)
    bench.at_most("Memory", filtered.memory.total, 1200, " MB")


def _against_a_tenth(bench: Bench, tenth: Path, whole: Path) -> None:
    for name, flags in [("every flag", _EVERY_FLAG), ("lenient rules", _LENIENT)]:
        bench.warm_up(ours(bench, _sample(bench), *flags))
        # A run that drops its only document ends with a message.
        options = {"output": None, "may_refuse": flags is _EVERY_FLAG}
        small, large = (ours(bench, each, *flags, name=f"{each.name}, {name}", **options) for each in (tenth, whole))
        replace(bench, repeats=1, weighs_timed_runs=True).race(small, large)
        bench.at_most("Time for ten times the input", large.seconds / small.seconds, 10)
        bench.at_most("Memory for ten times the input", large.memory.total / small.memory.total, 10)


@case
def filters_single(bench: Bench) -> None:
    """single.zip, one document of 100 MB, with the filters and against a tenth of it."""

    def build(path: Path, size: int) -> None:
        with zipfile.ZipFile(bench.corpora.single()) as archive:
            path.write_text(archive.read(archive.namelist()[0])[:size].decode(errors="ignore"))

    _against_a_tenth(bench, bench.corpora.made("single.txt", 10_000_000, build), bench.corpora.single())


@case
def filters_dots(bench: Bench) -> None:
    """1 MB of "a." repeated, with the filters and against a tenth of it."""

    def build(path: Path, count: int) -> None:
        path.write_text("a." * count)

    _against_a_tenth(bench, *(bench.corpora.made("dots.txt", count, build) for count in (50_000, 500_000)))
