"""The pipe: it reads the benchmarks when it is made, and then looks up each document's words."""

import unicodedata
from copy import copy
from itertools import compress

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import Batch
from databundle.arrays.drops import CONTAMINATED, Matches
from databundle.arrays.ids import offsets_of
from databundle.arrays.ragged import Ragged
from databundle.base.errors import InputError, UsageError
from databundle.base.terminal import counted
from databundle.pipes.decontaminate.benchmarks import Benchmark, Given, Place, read_benchmark
from databundle.pipes.filtering import Filter, Verdicts
from databundle.pipes.whole_texts import whole_texts
from databundle.recipe.steps import Description, Stage
from databundle.store.benchmarks import BenchmarkRecord, stretches_of
from databundle.tables.refusals import checked_name

SHORTEST = 8  # Fewer words turn up in unrelated text.
MOST_ITEMS = 100  # A run that more items share is a template, and counts only for the first.
_VERSION = 1


class Decontaminate(Filter):
    """Drops the documents that share `words` normalised words in a row with a text of a benchmark's item.

    A benchmark is `FILE[:KEY]`, a DataSet or a DataBundle. Without a key, every text of an item is used. A shorter
    text of at least 8 words must occur whole.
    """

    hint = "The benchmark may lie among the input, or have stock phrases under a key that FILE:KEY would leave out."

    def __init__(
        self, *benchmarks: Given, words: int = 13, field_name: str = "text", num_proc: int | None = None
    ) -> None:
        if not benchmarks:
            raise UsageError("Name at least one benchmark, as FILE or FILE:KEY.")
        if isinstance(words, bool) or not isinstance(words, int) or words < 1:
            raise UsageError(f"words is how many in a row make a match, such as 13, and cannot be {words!r}.")
        from databundle.pipes.shingles import VERSION  # First, as it says what to install.  # noqa: I001
        from databundle.pipes.decontaminate.index import Index

        self.words, self.field_name, self.num_proc = words, checked_name(field_name), num_proc
        self.reads, self._sifted, self._version = (field_name,), True, [_VERSION, VERSION]
        read = [read_benchmark(given, number) for number, given in enumerate(benchmarks, 1)]
        self._specs = [each.spec for each in read]
        hashed, self._records = zip(*map(self._hashed, read), strict=True)
        # One file may come twice, with different keys.
        numbers = {place: n for n, place in enumerate(dict.fromkeys(p for each in read for p in each.items))}
        owners = np.array([numbers[place] for each in read for place, texts in each.items.items() for _ in texts])
        self._index = Index.of(Ragged.chained(hashed), owners, min(SHORTEST, words), words, MOST_ITEMS)
        self._sources = pa.array([source.key for source, _ in numbers], pa.string()).dictionary_encode()
        self._lines = np.array([line for _, line in numbers], np.int64)

    def _hashed(self, benchmark: Benchmark) -> tuple[Ragged, BenchmarkRecord]:
        from databundle.pipes.shingles import word_hashes

        items, shortest = benchmark.items, min(SHORTEST, self.words)
        words = word_hashes(Ragged.of_texts(text for texts in items.values() for _, text in texts))
        keyed = ((place, key) for place, texts in items.items() for key, _ in texts)
        usable: list[tuple[Place, str]] = list(compress(keyed, (words.lengths >= shortest).tolist()))
        if not usable:
            raise InputError(
                f"The benchmark {benchmark.name} could match nothing: it has {counted(len(items), 'item')}, and no "
                f"text of {shortest} words or more. Check the file and the key."
            )
        matchable = {place for place, _ in usable}
        return words, {
            "name": benchmark.name,
            "content": benchmark.digest(),
            "keys": list(dict.fromkeys(key for _, key in usable)),
            "items": len(items),
            "too_short": stretches_of(place for place in items if place not in matchable),
        }

    def judge(self, batch: Batch) -> Verdicts:
        from databundle.pipes.shingles import word_hashes

        texts = whole_texts(batch, self.field_name, with_system=True)
        rows, items = self._index.search(word_hashes(texts), sifted=self._sifted)
        counts = np.bincount(rows, minlength=len(batch))
        matches = Matches(self._sources.take(items), self._lines[items], offsets_of(counts[counts > 0]))
        return Verdicts(np.minimum(counts, 1), [CONTAMINATED], matches=matches)

    def describe(self) -> Description:
        return {
            "pipe": "Decontaminate",
            "arguments": {"benchmarks": list(self._specs), "words": self.words, "field_name": self.field_name},
            "benchmarks": list(self._records),
            "version": self._version,
            "unicode": unicodedata.unidata_version,
        }

    def plain(self) -> Stage:
        twin = copy(self)
        twin._sifted = False
        return twin

    def __repr__(self) -> str:
        return f"Decontaminate({', '.join(repr(record['name']) for record in self._records)})"
