"""compare: how many tokens each tokenizer makes of each corpus, and what it loses on the way."""

import os
import posixpath
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from databundle.analysis import charts, tables
from databundle.analysis.measuring import measure
from databundle.analysis.sampling import draw
from databundle.analysis.tables import Row
from databundle.arrays.ids import id_dtype
from databundle.base import storage
from databundle.base.errors import InputError, UsageError
from databundle.base.quantities import parse_count
from databundle.base.terminal import log, printable, progress_bar
from databundle.formats.megatron_index import HEADER
from databundle.recipe import reading
from databundle.recipe.recipe import Recipe, recipe_of
from databundle.tables.bundle import DataBundle
from databundle.tables.dataset import DataSet
from databundle.tables.refusals import WrongTypeError, no_field
from databundle.tokenizers import Tokenizer, load_tokenizer
from databundle.tokenizers.tokenizer import check_choice

Corpus = DataBundle | DataSet
TokenizerName = str | os.PathLike[str] | Tokenizer


@dataclass(frozen=True, repr=False)
class Comparison:
    """`rows` has a dict for each corpus and tokenizer. Printing it gives a table."""

    rows: list[Row]

    def to_text(self, output_format: str = "table") -> str:
        """As "table", "markdown", "csv" or "json". Only the first two round the ratios."""
        check_choice("output_format", output_format, tuple(tables.FORMATS))
        return tables.FORMATS[output_format](self.rows)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Write a chart of bytes a token, as .png, .svg or .pdf."""
        address = os.fspath(path)
        storage.put(storage.absolute(address), charts.compression(self.rows, charts.format_of(address)))

    def __repr__(self) -> str:
        return self.to_text()


def compare(
    corpora: Corpus | Mapping[str, Corpus],
    tokenizers: TokenizerName | Iterable[TokenizerName] | Mapping[str, TokenizerName],
    *,
    baseline: TokenizerName | None = None,
    field_name: str = "text",
    special_tokens: bool = False,
    special_strings: str = "match",
    sample_size: int | str | None = None,
    seed: int = 0,
    num_proc: int | None = None,
) -> Comparison:
    """Measure each tokenizer on each corpus, which is read once. A dict of either gives the labels.

    The splits of a bundle count together. `baseline` is the tokenizer whose length is 1; by default, the first.
    `special_tokens` also counts what a tokenizer puts around each text. With `sample_size`, the figures are
    estimated from that many documents of each corpus.
    """
    check_choice("special_strings", special_strings, ("match", "text"))
    size = None if sample_size is None else parse_count(sample_size, "--sample-size")
    if seed < 0:
        raise UsageError(f"--seed is 0 or more, not {seed}.")
    if num_proc is not None and num_proc < 0:
        raise UsageError(f"--workers is a number of cores, not {num_proc}.")
    labelled = _labelled_corpora(corpora, field_name)
    chosen, baseline_label = _labelled_tokenizers(tokenizers, baseline)
    rows: list[Row] = []
    for corpus, recipes in labelled.items():
        routes = [reading.route_of(recipe, num_proc) for recipe in recipes]
        passes = [(route.settled() if route.moves else route).as_pass() for route in routes]
        sample = None if size is None else draw(passes, field_name, size, seed, num_proc, printable(corpus))
        passes = [sample.as_pass()] if sample else passes
        with progress_bar(sum(each.stored_bytes for each in passes), printable(corpus)) as bar:
            totals, skipped = measure(passes, field_name, [*chosen.values()], special_strings, num_proc, bar)
        if skipped := sample.skipped if sample else skipped:
            log.warning("Bad records left out of %s: %s", printable(corpus), f"{skipped:,}")
        if not totals[0]["bytes"]:
            remedy = "Raise --sample-size." if sample and sample.nbytes else "Check the input and --json-keys."
            raise InputError(f"Found no text under {field_name!r} in {corpus}. {remedy}")
        sampled = None
        if sample and sample.seen > sample.size:
            sampled, totals = sample.size, list(map(sample.scaled, totals))
        counts = dict(zip(chosen, totals, strict=True))
        lengths = {label: _length(chosen[label], counts[label], special_tokens) for label in chosen}
        for label, tokenizer in chosen.items():
            figures = _figures(tokenizer, counts[label], lengths[label], lengths[baseline_label])
            how = {"special_tokens": special_tokens, "estimate": sampled is not None, "sample_size": sampled}
            rows.append({"corpus": corpus, "tokenizer": label, **figures, "baseline": baseline_label, **how})
    return Comparison(rows)


def _length(tokenizer: Tokenizer, counts: Counter[str], special_tokens: bool) -> int:
    return counts["tokens"] + special_tokens * counts["texts"] * sum(map(len, tokenizer.template))


def _figures(tokenizer: Tokenizer, counts: Counter[str], tokens: int, baseline_tokens: int) -> Row:
    nbytes, chars = counts["bytes"], counts["chars"]
    return {
        "vocab_size": tokenizer.size,
        "n_documents": counts["documents"],
        "n_bytes": nbytes,
        "n_chars": chars,
        "n_tokens": tokens,
        "n_bytes/n_tokens": _ratio(nbytes, tokens),
        "n_chars/n_tokens": _ratio(chars, tokens),
        "n_tokens/n_bytes": _ratio(tokens, nbytes),
        "n_tokens/n_chars": _ratio(tokens, chars),
        "g_bytes/b_tokens": _ratio(nbytes / 2**30, tokens / 10**9),
        "t_bytes/t_tokens": _ratio(nbytes / 2**40, tokens / 10**12),
        "b_tokens/g_bytes": _ratio(tokens / 10**9, nbytes / 2**30),
        "nsl": _ratio(tokens, baseline_tokens),
        "unknown_share": _ratio(counts["unknown"], tokens),
        "unchanged_share": _ratio(counts["unchanged"], counts["documents"]),
        "shard_bytes": _shard_bytes(tokenizer, counts),
    }


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _shard_bytes(tokenizer: Tokenizer, counts: Counter[str]) -> int:
    """The .bin and .idx that `preprocess` writes by default: with the template and EOD, less empty documents."""
    head, tail = tokenizer.template
    documents, sequences = counts["filled documents"], counts["filled texts"]
    tokens = counts["tokens"] + sequences * len(head + tail) + documents * (tail[-1:] != (tokenizer.eod_id,))
    return tokens * id_dtype(tokenizer.size).itemsize + HEADER.size + 12 * sequences + 8 * (documents + 1)


def _labelled_corpora(corpora: Any, field_name: str) -> dict[str, list[Recipe]]:
    labelled: dict[str, list[Recipe]] = {}
    for label, corpus in corpora.items() if isinstance(corpora, Mapping) else [(None, corpora)]:
        if not isinstance(corpus, DataBundle | DataSet):
            raise WrongTypeError(
                f"A corpus is a DataBundle or a DataSet, not {type(corpus).__name__}. "
                "Pass load(path), or a dict from labels to such."
            )
        recipes = list(map(recipe_of, corpus.datasets.values() if isinstance(corpus, DataBundle) else [corpus]))
        name = _name_of(recipes) if label is None else str(label)
        for recipe in recipes:
            if (fields := recipe.fields()) and field_name not in fields:
                raise no_field(field_name, fields, f"The corpus {name} has no")
        labelled[name] = recipes
    if not labelled:
        raise UsageError("Give at least one corpus.")
    return labelled


def _name_of(recipes: Sequence[Recipe]) -> str:
    files = {file.name for recipe in recipes for file in recipe.origin.files}
    return posixpath.basename(files.pop()) if len(files) == 1 else "corpus"


def _labelled_tokenizers(given: Any, baseline: TokenizerName | None) -> tuple[dict[str, Tokenizer], str]:
    """The tokenizers by label, with the baseline among them, and its label."""
    chosen: dict[str, Tokenizer] = {}

    def add(name: TokenizerName) -> str:
        tokenizer = name if isinstance(name, Tokenizer) else load_tokenizer(name)
        label, number = tokenizer.name, 1
        while chosen.setdefault(label, tokenizer) != tokenizer:  # Two of one name may differ in their contents.
            label = f"{tokenizer.name} ({(number := number + 1)})"
        return label

    if isinstance(given, Mapping):
        chosen |= {str(label): load_tokenizer(name) for label, name in given.items()}
    else:
        for name in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
            add(name)
    if not chosen:
        raise UsageError("Name at least one tokenizer with --tokenizers.")
    if baseline is None or baseline in chosen:
        return chosen, str(baseline or next(iter(chosen)))
    wanted = load_tokenizer(baseline)
    return chosen, next((label for label, tokenizer in chosen.items() if tokenizer == wanted), None) or add(wanted)
