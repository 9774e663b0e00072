"""Other formats against the same text as JSON Lines, and the search for files."""

import gzip
import json
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from xml.sax.saxutils import escape

from bench import Bench, Program
from cases import case, ours

_NOT_IN_XML = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]")
_BYTES = 100_000_000
_COPIES = 2  # So that even in gzip the workers are processes, as they are on the larger input.
_PAGE_CHARACTERS = 6000  # About the mean of Wikipedia and of Common Crawl.
_PAGE = """  <page>
    <title>Page {number}</title>
    <ns>0</ns>
    <id>{number}</id>{redirect}
    <revision>
      <id>{number}</id>
      <timestamp>2024-01-01T00:00:00Z</timestamp>
      <contributor>
        <username>Editor</username>
        <id>1</id>
      </contributor>
      <model>wikitext</model>
      <format>text/x-wiki</format>
      <text xml:space="preserve">{text}</text>
      <sha1>0123456789abcdefghijklmnopqrstu</sha1>
    </revision>
  </page>
"""
_RECORD = (
    b"WARC/1.0\r\nWARC-Type: conversion\r\nWARC-Target-URI: https://example.org/%d\r\n"
    b"WARC-Date: 2024-01-01T00:00:00Z\r\nWARC-Record-ID: <urn:uuid:00000000-0000-0000-0000-000000000001>\r\n"
    b"WARC-Refers-To: <urn:uuid:00000000-0000-0000-0000-000000000002>\r\n"
    b"WARC-Block-Digest: sha1:ABCDEFGHIJKLMNOPQRSTUVWXYZ234567\r\nWARC-Identified-Content-Language: eng\r\n"
    b"Content-Type: text/plain\r\nContent-Length: %d\r\n\r\n%b\r\n\r\n"
)
_FIND = """import json, sys, time
from databundle.loaders import load
start = time.perf_counter()
load(sys.argv[1])
print(json.dumps({"seconds": time.perf_counter() - start}))"""

Writer = Callable[[Iterator[str]], Iterator[bytes]]


def _jsonl(texts: Iterator[str]) -> Iterator[bytes]:
    return (json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n" for text in texts)


def _jsonl_gzip(texts: Iterator[str]) -> Iterator[bytes]:
    yield gzip.compress(b"".join(_jsonl(texts)), 1)


def _wet(texts: Iterator[str]) -> Iterator[bytes]:
    return (_RECORD % (number, len(body), body) for number, body in enumerate(map(str.encode, texts)))


def _wet_gzip(texts: Iterator[str]) -> Iterator[bytes]:
    return (gzip.compress(record, 1) for record in _wet(texts))


def _dump(texts: Iterator[str]) -> Iterator[bytes]:
    """A redirect follows each article, as half of Wikipedia's pages are redirects."""
    yield b"<mediawiki>\n"
    for number, text in enumerate(texts):
        yield _PAGE.format(number=number, redirect="", text=escape(text, {'"': "&quot;"})).encode()
        yield _PAGE.format(number=number, redirect='<redirect title="A" />', text="#REDIRECT [[A]]").encode()
    yield b"</mediawiki>\n"


def _written(bench: Bench, name: str, write: Writer, times: int = _COPIES) -> Path:
    def texts(size: int) -> Iterator[str]:
        with bench.corpora.mix().open("rb") as file:
            for line in file.readlines(size):
                text = _NOT_IN_XML.sub("", json.loads(line)["text"])
                if text[:9].upper() != "#REDIRECT":
                    yield from (text[at : at + _PAGE_CHARACTERS] for at in range(0, len(text), _PAGE_CHARACTERS))

    def build(path: Path, size: int) -> None:
        with path.open("wb") as file:
            file.writelines([b"".join(write(texts(size)))] * times)

    return bench.corpora.made(f"bytes-{times}-times-{name}", _BYTES, build)


def _against_json_lines(bench: Bench, name: str, write: Writer, *flags: str) -> None:
    lines = ("pages.jsonl.gz", _jsonl_gzip) if name.endswith(".gz") else ("pages.jsonl", _jsonl)
    us = ours(bench, _written(bench, name, write), *flags, name=name, weigh=True)
    them = ours(bench, _written(bench, *lines), name=lines[0], weigh=True)
    larger = _written(bench, name, write, 3 * _COPIES)
    more = ours(bench, larger, *flags, name=f"{name}, three times", output=None, weigh=True)
    bench.race(us, them, more)
    bench.at_most("Time against JSON Lines", us.seconds / them.seconds, 2)
    bench.note("CPU time against JSON Lines", us.cpu.tree / them.cpu.tree)
    bench.at_most("Memory for three times the input", more.memory.total / us.memory.total, 1.25)


@case
def wet(bench: Bench) -> None:
    """The mix as a WET file, against JSON Lines."""
    _against_json_lines(bench, "pages.wet", _wet)


@case
def wet_gzip(bench: Bench) -> None:
    """The same with a gzip member for each record, as Common Crawl has it, against JSON Lines in gzip."""
    _against_json_lines(bench, "pages.warc.wet.gz", _wet_gzip)


@case
def mediawiki(bench: Bench) -> None:
    """The mix as a MediaWiki dump, against JSON Lines."""
    _against_json_lines(bench, "pages.xml", _dump, "--format", "mediawiki")


@case
def baseline_finding_files(bench: Bench) -> None:
    """`load` on a folder of 100,000 files, against --baseline."""
    pythons = {"databundle": sys.executable, "baseline": bench.baseline_python()}
    folder = bench.corpora.one_line_files(100_000)
    us, them = (Program(name, [python, "-c", _FIND, folder], None) for name, python in pythons.items())
    bench.race(us, them)
    bench.at_most("Time against the baseline", us.seconds / them.seconds, 1)
