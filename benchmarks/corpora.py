"""The corpora. Each is built on first use, and kept.

mix.jsonl    about 115 MB of Debian's documentation: prose, markup and code, in over twenty languages
mix10.jsonl  the same ten times over
single.zip   one document of 100 MB, the shape of enwik8.zip
"""

import gzip
import html
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, cycle, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from measure import CaseError

_PACKAGES = ["linux-doc-6.1", "python3.11-doc", "dict-gcide", "debian-handbook"]  # Of Debian 12.


@dataclass(frozen=True)
class Corpora:
    folder: Path
    given: Path | None
    wikipedia: Path | None
    scale: float

    def mix(self) -> Path:
        return self._whole_mix() if self.scale == 1 else self.start_of_mix(self._whole_mix().stat().st_size)

    def mix10(self) -> Path:
        return self.mix_repeated(10)

    def mix_repeated(self, times: int) -> Path:
        def build(path: Path) -> None:
            with path.open("wb") as file:
                file.writelines([self.mix().read_bytes()] * times)

        return self._kept(f"mix{times}.jsonl", build)

    def mix_reworded(self, times: int) -> Path:
        """As large as the mix repeated, but each copy of a document has its words in another order."""

        def texts() -> Iterator[str]:
            for stride in range(1, times + 1):
                for words in (text.split(" ") for text in self._texts()):
                    yield " ".join(chain.from_iterable(words[start::stride] for start in range(stride)))

        return self._kept(f"mix{times}-reworded.jsonl", lambda path: _write_jsonl(path, texts()))

    def single(self) -> Path:
        def build(path: Path) -> None:
            text = "\n".join([self._wikipedia_xml(), *self._texts()]).encode()[: self._scaled(100_000_000)]
            with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
                archive.writestr("single", text.decode(errors="ignore"))

        return self._kept("single.zip", build)

    def start_of_mix(self, size: int) -> Path:
        def build(path: Path) -> None:
            with self._whole_mix().open("rb") as file:
                path.write_bytes(b"".join(file.readlines(self._scaled(size))))

        return self._kept(f"first-{size}-bytes.jsonl", build)

    def three_lines(self) -> Path:
        return self._kept("three-lines.jsonl", lambda path: _write_jsonl(path, ["One line.", "Another.", "A third."]))

    def parquet(self) -> Path:
        return self._kept("mix.parquet", lambda path: pq.write_table(pa.table({"text": list(self._texts())}), path))

    def zstd(self) -> Path:
        return self._kept("mix.jsonl.zst", lambda path: path.write_bytes(pa.compress(self.mix().read_bytes(), "zstd")))

    def gzip_copies(self, count: int) -> Path:
        def build(folder: Path) -> None:
            packed = self._kept(
                "mix.jsonl.gz", lambda path: path.write_bytes(gzip.compress(self.mix().read_bytes(), 6))
            )
            folder.mkdir()
            for number in range(count):
                shutil.copy(packed, folder / f"{number:02d}.jsonl.gz")

        return self._kept(f"{count}-gzip-copies", build)

    def mix_in_files(self, count: int) -> Path:
        return self._kept(f"mix-in-{count}-files", lambda path: self._deal(self.mix(), path, count))

    def reworded_in_files(self, count: int) -> Path:
        return self._kept(f"reworded-in-{count}-files", lambda path: self._deal(self.mix_reworded(10), path, count))

    def one_line_files(self, count: int) -> Path:
        return self._kept(f"{count}-files", lambda path: self._deal(self.one_line_documents(count), path, count))

    def one_line_documents(self, count: int) -> Path:
        lines = (line for text in self._texts() for line in text.split("\n") if line.strip())
        chosen = islice(cycle(lines), self._scaled(count))
        return self._kept(f"{count}-lines.jsonl", lambda path: _write_jsonl(path, chosen))

    def unique_words(self, size: int) -> Path:
        """Documents of 1,000 random words of 11 letters, so hardly a word comes twice."""

        def texts() -> Iterator[str]:
            generator = np.random.default_rng(0)
            for _ in range(self._scaled(size // 12_000)):
                letters = generator.integers(ord("a"), ord("z") + 1, 12_000, np.uint8)
                letters[::12] = ord(" ")
                yield letters.tobytes().decode()

        return self._kept(f"{size}-bytes-of-words.jsonl", lambda path: _write_jsonl(path, texts()))

    def made(self, name: str, count: int, build: Callable[[Path, int], object]) -> Path:
        """A file of `count` things, which owes nothing to the mix."""
        count = self._scaled(count)
        return _in_page_cache(_built(self.folder / "made" / f"{count}-{name}", lambda path: build(path, count)))

    def _scaled(self, amount: int) -> int:
        return max(1, round(amount * self.scale))

    def _texts(self) -> Iterator[str]:
        with self.mix().open("rb") as lines:
            yield from (json.loads(line)["text"] for line in lines)

    def _deal(self, source: Path, folder: Path, count: int) -> None:
        folder.mkdir()
        lines, count = source.read_bytes().splitlines(keepends=True), self._scaled(count)
        for number in range(count):
            share = lines[len(lines) * number // count : len(lines) * (number + 1) // count]
            (folder / f"{number:06d}.jsonl").write_bytes(b"".join(share))

    def _kept(self, name: str, build: Callable[[Path], object]) -> Path:
        if self.given and self.scale == 1 and (self.given / name).exists():
            return _in_page_cache(self.given / name)
        mix = self._whole_mix()
        source = xxhash.xxh32_hexdigest(f"{mix} {mix.stat().st_size} {mix.stat().st_mtime_ns} {self.scale}".encode())
        return _in_page_cache(_built(self.folder / source / name, build))

    def _whole_mix(self) -> Path:
        if self.given:
            return self.given / "mix.jsonl"
        name = f"mix-with-{self.wikipedia.stem}.jsonl" if self.wikipedia else "mix.jsonl"
        return _built(self.folder / name, self._build_mix)

    def _wikipedia_xml(self) -> str:
        if not self.wikipedia:
            return ""
        with zipfile.ZipFile(self.wikipedia) as archive:
            return archive.read(archive.namelist()[0]).decode()

    def _build_mix(self, path: Path) -> None:
        articles = map(html.unescape, re.findall(r"<text[^>]*>(.*?)</text>", self._wikipedia_xml(), re.DOTALL))
        with tempfile.TemporaryDirectory() as scratch:
            download = ["apt-get", "-qq", "download", *_PACKAGES]
            if not shutil.which("apt-get") or subprocess.run(download, cwd=scratch, stdout=sys.stderr).returncode:
                raise CaseError("The corpus is made of Debian 12's packages. Run `apt-get update`, or pass --corpus.")
            for package in Path(scratch).glob("*.deb"):
                subprocess.run(["dpkg-deb", "-x", package, scratch], check=True)
            texts = list(filter(None, [*_documentation(Path(scratch, "usr/share")), *articles]))
        random.Random(0).shuffle(texts)
        _write_jsonl(path, texts)


def _documentation(share: Path) -> Iterator[str]:
    for manual in ("linux-doc-6.1", "python3.11"):
        for path in sorted(share.glob(f"doc/{manual}/html/_sources/**/*.txt")):
            yield path.read_text("utf-8")
    entries = gzip.decompress((share / "dictd/gcide.dict.dz").read_bytes()).decode("latin-1").split("\n\n")
    for start in range(0, len(entries), 25):
        yield "\n\n".join(entries[start : start + 25])
    for path in sorted(share.glob("doc/debian-handbook/html/*/*.html")):
        yield html.unescape(re.sub(r"<[^>]+>", "", path.read_text("utf-8")))


def _write_jsonl(path: Path, texts: Iterable[str]) -> None:
    quoted = json.JSONEncoder(ensure_ascii=False).encode
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f'{{"text": {quoted(text)}}}\n' for text in texts)


def _built(path: Path, build: Callable[[Path], object]) -> Path:
    if not path.exists():
        print(f"Building {path}", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            build(Path(scratch, path.name))
            Path(scratch, path.name).rename(path)
    return path


def _in_page_cache(path: Path) -> Path:
    """Read it once, so that the first program to run does not wait for the disk."""
    for member in path.iterdir() if path.is_dir() else [path]:
        with member.open("rb", buffering=0) as file:
            while file.read(1 << 20):
                pass
    return path
