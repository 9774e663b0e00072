"""Input on which time or memory could grow faster than the job. These cases need no corpus."""

import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from bench import Bench, Program
from cases import case, preprocess
from measure import measure

Build = Callable[[Path, int], object]

_MEMORY_MB = 900
_SKIP = ("--on-error", "skip")
_BY_LINE = ("--split-docs", "line")
_MARKS = "\u0301\u0316"  # Out of canonical order, so that normalizing has to sort them.
_PARAGRAPH = "The quick brown fox jumps over the lazy dog, and then it sleeps. "


def _repeated(unit: bytes, head: bytes = b"", tail: bytes = b"") -> Build:
    return lambda path, count: path.write_bytes(head + unit * count + tail)


def _document(text: Callable[[int], str]) -> Build:
    return lambda path, count: path.write_text(json.dumps({"text": text(count)}) + "\n")


def _table(column: Callable[[int], pa.Array]) -> Build:
    def build(path: Path, count: int) -> None:
        table = pa.table({"text": column(count)})
        if path.suffix == ".parquet":
            pq.write_table(table, path, store_schema=False)
        else:
            with pa.ipc.new_file(path, table.schema) as writer:
                writer.write_table(table)

    return build


def _race(bench: Bench, *programs: Program) -> None:
    """One run of each, which is timed and weighed at once."""
    replace(bench, repeats=1, weighs_timed_runs=True).race(*programs)


def _tiny(bench: Bench, *flags: object) -> Program:
    source = bench.corpora.made("tiny.jsonl", 3, _repeated(b'{"text": "One line."}\n'))
    program = Program("three lines", preprocess(source, *flags), None)
    bench.warm_up(program)
    return program


def _growth(
    bench: Bench,
    name: str,
    count: int,
    build: Build,
    flags: Sequence[object] = (),
    *,
    against_tiny: bool = False,
    **options: Any,
) -> None:
    """`count` of something, against a tenth of that."""
    sources = (bench.corpora.made(name, size, build) for size in (count // 10, count))
    small, large = (Program(source.name, preprocess(source, *flags), None, **options) for source in sources)
    tiny = _tiny(bench, *(flag for flag in flags if flag == "--ftfy"))
    _race(bench, *[tiny] * against_tiny, small, large)
    _judge(bench, small, large)
    if against_tiny:
        bench.at_most("Time against three lines", large.seconds / tiny.seconds, 4)


def _judge(bench: Bench, small: Program, large: Program) -> None:
    bench.at_most("Memory", max(small.memory.total, large.memory.total), _MEMORY_MB, " MB")
    bench.at_most("Time for ten times the input", large.seconds / small.seconds, 10)


@case
def combining_marks(bench: Bench) -> None:
    """One letter with 150,000 pairs of combining marks, without and with --ftfy."""
    build = _document(lambda count: "a" + _MARKS * count)
    for flags in ((), ("--ftfy",)):
        _growth(bench, "marks.jsonl", 150_000, build, flags, against_tiny=True, may_refuse=True)


@case
def nested_entities(bench: Bench) -> None:
    """&amp; nested 200,000 times, with --ftfy."""
    _growth(bench, "amp.jsonl", 200_000, _document(lambda count: "&" + "amp;" * count), ["--ftfy"], may_refuse=True)


@case
def bad_records(bench: Bench) -> None:
    """4 million bad records with --on-error skip, in each format."""
    for name, build, flags in [
        ("bad.jsonl", _repeated(b"{oops\n"), ()),
        ("bad.json", _repeated(b"1,", b"[", b"1]"), ()),
        ("bad.txt", _repeated(b"\xff\n"), _BY_LINE),
        ("bad.csv", _repeated(b"a\n", b"id,text\n"), ()),
        ("bad.parquet", _table(lambda count: pa.nulls(count, pa.string())), ()),
    ]:
        _growth(bench, name, 4_000_000, build, [*flags, *_SKIP], against_tiny=True, may_refuse=True)


@case
def dictionary_tables(bench: Bench) -> None:
    """A text of 530 kB that a dictionary repeats: 4,096 times in Parquet, which is over 2 GiB, and 1,000 in Arrow."""
    text = [_PARAGRAPH * 8200]
    build = _table(lambda count: pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), text))
    _growth(bench, "dictionary.parquet", 4096, build)
    _growth(bench, "dictionary.arrow", 1000, build)


@case
def long_padding(bench: Bench) -> None:
    """10,000 short documents, each padded to 32,768 tokens."""
    _growth(bench, "short.jsonl", 10_000, _repeated(b'{"text": "One line."}\n'), ["--pad", "--max-length", 32_768])


@case
def short_lines(bench: Bench) -> None:
    """Millions of documents of one letter."""
    _growth(bench, "letters.txt", 8_000_000, _repeated(b"a\n"), _BY_LINE)
    _growth(bench, "letters.jsonl", 2_000_000, _repeated(b'"a"\n'))
    _growth(bench, "letters.csv", 1_000_000, _repeated(b"a\n", b"text\n"))


@case
def token_offset(bench: Bench) -> None:
    """inspect --token-offset in the middle of one document of 100 MB."""
    programs = []
    for count in (150_000, 1_500_000):
        command = preprocess(source := bench.corpora.made("prose.txt", count, _repeated(_PARAGRAPH.encode())))
        shutil.rmtree(folder := bench.work / f"inspected-{count}", ignore_errors=True)
        folder.mkdir(parents=True)
        measure(command, folder, bench.environment, interval=60)
        inspect = [*command[:3], "inspect", folder / "out", "--token-offset", source.stat().st_size // 8]
        programs.append(Program(source.name, inspect, None))
    _race(bench, *programs)
    _judge(bench, *programs)


@case
def uncut_document(bench: Bench) -> None:
    """One document of 100 million letters, with no place to cut it."""

    def build(path: Path, count: int) -> None:
        path.write_bytes(np.random.default_rng(0).integers(ord("a"), ord("z") + 1, count, np.uint8).tobytes())

    _growth(bench, "word.txt", 100_000_000, build, may_refuse=True)


EXTREMES = [
    each.__name__.replace("_", "-")
    for each in (
        *(combining_marks, nested_entities, bad_records, dictionary_tables),
        *(long_padding, short_lines, token_offset, uncut_document),
    )
]
