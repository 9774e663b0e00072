"""Shares a batch of texts among the engines and the cores, in jobs of bounded size."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import TypeVar

import numpy as np

from databundle.arrays.ids import id_dtype, offsets_of
from databundle.arrays.ragged import Indexes, Ragged
from databundle.base.errors import InputError, RowError
from databundle.base.memory import release_freed
from databundle.base.quantities import parse_count
from databundle.base.settings import huge_bytes
from databundle.execution.local import spread
from databundle.tokenizers.cutting import Cuts, cut
from databundle.tokenizers.fast_path import fast_path
from databundle.tokenizers.model import Model

Result = TypeVar("Result")

_FAST_JOB_BYTES = 1 << 20
_PIECES_PER_JOB = 8
_UNCUT_VARIABLE = "DATABUNDLE_UNCUT_BYTES"


def encode_texts(
    model: Model, texts: Ragged, *, fast: bool, match_specials: bool, are_words: bool = False
) -> tuple[Ragged, Counter[str]]:
    reference = partial(_encode_plainly, model, match_specials)
    path = fast_path(model) if fast and len(texts) else None
    if path is None:
        ids = _each_once(reference, texts) if fast and are_words and len(texts) else reference(texts)
        return ids, Counter({f"documents encoded by {model.engine}": len(texts)})
    encode = partial(path.encode, match_specials=match_specials, reference=reference)
    # An ordinary batch is over too soon to be worth sharing out.
    results, firsts = _in_jobs(encode, texts, model.cuts, _FAST_JOB_BYTES, huge_bytes(), Model.uncut_bytes)
    notes = []

    def ids_of_jobs() -> Iterator[Ragged]:
        for result in results:
            notes.append((result.routed_bytes, result.checked))
            yield result.ids

    ids = _by_text(model, ids_of_jobs(), firsts)
    routed_bytes, checks = (np.diff(offsets_of(np.concatenate(note))[firsts]) for note in zip(*notes, strict=True))
    routed = np.flatnonzero(routed_bytes)
    wholly = int(np.count_nonzero(routed_bytes[routed] == texts.lengths[routed]))
    counts = {
        "documents encoded by gigatoken": len(texts) - wholly,
        "documents encoded by tokenizers": wholly,
        "documents with passages encoded by tokenizers": len(routed) - wholly,
        "documents cross-checked": int(np.count_nonzero(checks)),
    }
    return ids, Counter(counts)


def _each_once(encode: Callable[[Ragged], Ragged], words: Ragged) -> Ragged:
    """Words repeat, and a library spends far more on each text than a look-up costs."""
    coded = words.arrow().dictionary_encode()
    codes = coded.indices.to_numpy()
    try:
        return encode(Ragged.of_arrow(coded.dictionary)).take(codes)
    except RowError as failure:
        raise RowError(int(np.argmax(codes == failure.row)), failure.error) from None


def _encode_plainly(model: Model, match_specials: bool, texts: Ragged) -> Ragged:
    encode = partial(model.encode, match_specials=match_specials)
    return _by_text(
        model, *_in_jobs(encode, texts, model.cuts, model.job_bytes, 2 * model.job_bytes, model.uncut_bytes)
    )


def _by_text(model: Model, parts: Iterable[Ragged], firsts: Indexes) -> Ragged:
    """The buffer grows in place and each part is freed as it comes, so a huge document's ids exist only once."""
    values, lengths = bytearray(), []
    for part in parts:
        if len(part) == firsts[-1]:
            return Ragged(part.values, part.offsets[firsts])
        values += part.values.data
        lengths.append(part.lengths)
    return Ragged(np.frombuffer(values, id_dtype(model.size)), offsets_of(np.concatenate(lengths))[firsts])


def _in_jobs(
    encode: Callable[[Ragged], Result],
    texts: Ragged,
    cuts: Cuts | None,
    job_bytes: int,
    small_bytes: int,
    uncut_bytes: int,
) -> tuple[Iterable[Result], Indexes]:
    """The results for runs of pieces, and each text's first piece. A small batch is one job, on this thread."""
    uncut_bytes = uncut_limit(uncut_bytes)
    if len(texts.values) < small_bytes and texts.lengths.max(initial=0) <= uncut_bytes:
        return [encode(texts)], np.arange(len(texts) + 1)
    distance = job_bytes // _PIECES_PER_JOB if cuts else 0
    pieces, starts, firsts = cut(texts, cuts, cuts.every(texts, distance) if cuts else [])
    for piece in np.flatnonzero(pieces.lengths > uncut_bytes + distance)[:1].tolist():
        raise RowError(int(texts.rows_at(starts[piece])), too_long(len(pieces[piece]), uncut_bytes))

    def run(job: tuple[int, int]) -> Result:
        try:
            return encode(pieces.part(*job))
        except RowError as failure:
            row = int(np.searchsorted(firsts, job[0] + failure.row, side="right")) - 1
            raise RowError(row, failure.error) from None

    edges = np.searchsorted(pieces.offsets, np.arange(0, len(pieces.values), job_bytes)).tolist()
    results = spread(run, pairwise(sorted({*edges, len(pieces)})))
    return _releasing(results) if len(texts.values) > huge_bytes() else results, firsts


def uncut_limit(default: int) -> int:
    given = os.environ.get(_UNCUT_VARIABLE)
    return parse_count(given, _UNCUT_VARIABLE) if given else default


def too_long(size: int, limit: int) -> InputError:
    return InputError(
        f"This document has a stretch of about {size:,} bytes that this tokenizer can only encode whole, and the limit "
        f"is {limit:,}. Split or remove the document, or set {_UNCUT_VARIABLE} to its size or more, "
        "which can take 200 times as much memory."
    )


def _releasing(results: Iterable[Result]) -> Iterator[Result]:
    release_freed()
    yield from results
    release_freed()
