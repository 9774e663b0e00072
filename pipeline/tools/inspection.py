"""inspect_shards: the figures of a run, or one document with the place that it came from."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from databundle.arrays.ids import Ids, offsets_of
from databundle.arrays.schema import NOT_LEARNED
from databundle.base.addresses import redact
from databundle.base.errors import UsageError
from databundle.formats.row_reader import RowShard
from databundle.formats.rows import IDS
from databundle.formats.shard import Shard
from databundle.store.conversations import learned_share
from databundle.store.manifest import TEXT
from databundle.tokenizers import Tokenizer, TokenVocabulary
from databundle.tools.stored_run import Prefix, StoredPair, StoredRun
from databundle.vocab.vocabulary import Vocabulary

_CONTEXT = 200
_LONGEST_SHOWN_WHOLE = 1_000_000  # Around a token. Decoding takes about 100 bytes an id.
_PERCENTILES = {"min": 0, "p1": 1, "p25": 25, "p50": 50, "p75": 75, "p99": 99, "max": 100}


def inspect_shards(
    prefix: Prefix,
    *,
    document: int | None = None,
    token_offset: int | None = None,
    tokenizer: str | Tokenizer | None = None,
) -> dict[str, Any]:
    """Counts and length percentiles, or one document, as JSON values.

    Documents and tokens are numbered from 0, through all the pairs that `prefix` names, in order.
    In a run of text, each byte counts as a token.
    Around a `token_offset` in a document of over a million tokens, `ids`, `text` and `sources` cover only the
    context; `excerpt` then gives its `position` in the document, and the `document_tokens`.
    A conversation also has `stretches`, each with its `position`, `tokens` and `text`, and whether it is `learned`.
    """
    if document is not None and token_offset is not None:
        raise UsageError("Give --doc or --token-offset, not both.")
    named = StoredRun.open(prefix)
    run = named.without_labels()
    for pair in run.pairs:
        pair.check_structure()
    if document is not None:
        pair, number = _find(run, [pair.dataset.num_documents for pair in run.pairs], document, "document")
        return _describe_document(run, pair, number, None, tokenizer)
    if token_offset is not None:
        pair, offset = _find(run, [pair.dataset.num_tokens for pair in run.pairs], token_offset, "token")
        return _describe_document(run, pair, pair.dataset.document_at(offset), offset, tokenizer)
    described = run.described(run.pairs[0].key)
    learned = learned_share(run.manifest, run.pairs[0].key) if run.manifest and named.is_whole else None
    return {
        **_figures(run.pairs),
        "tokenizer": described["tokenizer"] if described else None,
        "vocab_size": described["vocab_size"] if described else None,
        **({"holds": TEXT} if run.holds_text else {}),
        **({"learned_tokens": learned[0], "learned_share": learned[1]} if learned else {}),
        "pairs": [{"path": redact(p.address), "split": p.split, "key": p.key, **_figures([p])} for p in run.pairs],
    }


def _figures(pairs: Sequence[StoredPair]) -> dict[str, Any]:
    datasets = [pair.dataset for pair in pairs]
    lengths = np.concatenate([np.diff(each.document_starts(np.arange(each.num_documents + 1))) for each in datasets])
    percentiles = np.percentile(lengths, list(_PERCENTILES.values()), method="inverted_cdf")
    return {
        "documents": len(lengths),
        "sequences": sum(pair.num_sequences for pair in pairs),
        "tokens": sum(each.num_tokens for each in datasets),
        "dtype": ", ".join(dict.fromkeys(map(_stored_type, datasets))),
        "document_lengths": dict(zip(_PERCENTILES, map(int, percentiles), strict=True)),
    }


def _stored_type(shard: Shard) -> str:
    """Rows hold ids in 32 bits, whatever they are read as. Their text is read as bytes."""
    return str(IDS.value_type if isinstance(shard, RowShard) and shard.dtype != np.uint8 else shard.dtype.name)


def _find(run: StoredRun, sizes: Sequence[int], number: int, what: str) -> tuple[StoredPair, int]:
    run.only_key()
    edges = offsets_of(sizes)
    if not 0 <= number < edges[-1]:
        raise UsageError(f"There is no {what} {number}: they are numbered from 0 to {edges[-1] - 1}.")
    place = int(np.searchsorted(edges, number, side="right")) - 1
    return run.pairs[place], number - int(edges[place])


def _describe_document(
    run: StoredRun, pair: StoredPair, number: int, token_offset: int | None, tokenizer: str | Tokenizer | None
) -> dict[str, Any]:
    start, stop = pair.dataset.document_starts([number, number + 1]).tolist()
    length, at = stop - start, None if token_offset is None else token_offset - start
    first, last = 0, length
    if at is not None and length > _LONGEST_SHOWN_WHOLE:
        first, last = max(at - _CONTEXT, 0), min(at + 1 + _CONTEXT, length)
    ids, vocabulary = pair.dataset.tokens(start + first, start + last), run.vocabulary(pair.key, tokenizer)
    sources, filled = _sources(pair, number, first, last)
    filled = length if filled is None else filled
    found = {
        "path": redact(pair.address),
        "document": number,
        "token_offset": start,
        "position": at,
        "sources": sources,
        "padding": length - filled,
        "ids": ids.tolist(),
        "text": None if vocabulary is None else decode(vocabulary, ids[: max(filled - first, 0)]),
        "context": None
        if vocabulary is None or at is None
        else [decode(vocabulary, part) for part in _around(ids, at - first)],
    }
    if vocabulary is not None and (labels := run.labels_of(pair)) is not None:
        marks = labels.tokens(start + first, start + min(last, max(filled, first)))
        found["stretches"] = _stretches(vocabulary, ids, marks, first)
    return found if len(ids) == length else found | {"excerpt": {"position": first, "document_tokens": length}}


def _stretches(vocabulary: Vocabulary, ids: Ids, marks: Ids, first: int) -> list[dict[str, Any]]:
    """`marks` are labels, or a mask of bytes."""
    learned = marks != (0 if marks.dtype == np.uint8 else NOT_LEARNED)
    edges = sorted({0, *(np.flatnonzero(np.diff(learned)) + 1).tolist(), len(learned)})
    return [
        {"position": first + a, "tokens": b - a, "learned": bool(learned[a]), "text": decode(vocabulary, ids[a:b])}
        for a, b in pairwise(edges)
    ]


def _sources(pair: StoredPair, number: int, first: int, last: int) -> tuple[list[dict[str, Any]], int | None]:
    """The origins of a stretch of a document, and how many of all its tokens have one; None if that is unrecorded."""
    sources: list[dict[str, Any]] = []
    filled: int | None = None
    for rows in filter(len, pair.provenance(number)):
        edges = (filled or 0) + offsets_of(rows["tokens"].to_numpy())
        near = np.flatnonzero((edges[1:] >= first) & (edges[:-1] <= last))
        shown = rows.take(near).select(["file", "member", "unit", "line", "offset", "tokens"]).to_pylist()
        sources += [{"position": place, **row} for place, row in zip(edges[near].tolist(), shown, strict=True)]
        filled = int(edges[-1])
    return sources, filled


def _around(ids: Ids, position: int) -> list[Ids]:
    """The ids shortly before one, that one, and those shortly after it."""
    return [ids[max(position - _CONTEXT, 0) : position], ids[position:][:1], ids[position + 1 :][:_CONTEXT]]


def decode(vocabulary: Vocabulary, ids: Ids) -> str:
    if len(ids) and not 0 <= ids.min() <= int(ids.max()) < len(vocabulary):
        raise UsageError(f"These ids do not fit a vocabulary of {len(vocabulary):,}. Pass the right --tokenizer.")
    if isinstance(vocabulary, TokenVocabulary):
        return vocabulary.tokenizer.decode(ids.tolist())
    return " ".join(str(vocabulary.to_word(index)) for index in ids.tolist())
