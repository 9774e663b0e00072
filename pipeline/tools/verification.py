"""verify: every check that a pair, its manifest and the given options allow."""

import re
from dataclasses import dataclass, field

import numpy as np

from databundle.base.addresses import redact
from databundle.base.errors import InputError, UsageError
from databundle.base.terminal import progress_bar
from databundle.formats.catalog import writer_of
from databundle.run.flattening import UNTRACED_ROWS
from databundle.store.manifest import Pair, damaged
from databundle.tables.bundle import DataBundle
from databundle.tokenizers import Tokenizer, TokenVocabulary
from databundle.tools import pair_checks
from databundle.tools.dropped import check_dropped
from databundle.tools.source_check import check_source
from databundle.tools.stored_run import Prefix, StoredPair, StoredRun

_STRUCTURE = "header, lengths, offsets, file sizes and document index"
_CHECKSUMS = "checksums"
_COUNTS = "counts add up"
_RANGE = "ids within the vocabulary"
_EOD = "EOD at each document's end"
_SOURCE = "a sample of the source, encoded again"


@dataclass
class Verified:
    """The checks that passed, and those that were skipped, each with the reason."""

    pairs: int
    passed: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)


def verify(prefix: Prefix, *, tokenizer: str | Tokenizer | None = None, source: DataBundle | None = None) -> Verified:
    """Check a run or one pair, ours or not. The first failure raises an error that names the document.

    `tokenizer` gives the vocabulary and the EOD where no manifest does. `source` is the bundle as it was written,
    loaded and piped again; a sample of it is encoded with the reference engine and compared.
    """
    run = StoredRun.open(prefix)
    if source is not None and not run.manifest:
        raise UsageError("Comparing with the source needs the run's .meta folder, and these shards have none.")
    given = run.vocabulary("", tokenizer) if tokenizer is not None else None
    assert given is None or isinstance(given, TokenVocabulary)
    result = Verified(len(run.pairs))
    for pair in run.pairs:
        pair.check_structure()
    with progress_bar(sum(pair.dataset.num_tokens for pair in run.pairs), "verifying", unit=" tokens") as bar:
        for pair in run.pairs:
            result.skipped |= _verify_pair(run, pair, given)
            bar.update(pair.dataset.num_tokens)
    if run.manifest:
        for address, record in run.places.files_beside(run.manifest).items():
            pair_checks.check_file(address, record)
        _check_listing(run)
        _check_counts(run)
        check_dropped(run)
        writer_of(run.manifest).check_settings(run.places, run.manifest, mend=False)
    else:
        result.skipped |= dict.fromkeys([_CHECKSUMS, _COUNTS], "there is no manifest")
    result.passed = [check for check in (_STRUCTURE, _CHECKSUMS, _COUNTS, _RANGE, _EOD) if check not in result.skipped]
    if source is None:
        result.skipped[_SOURCE] = "--source was not given"
    else:
        result.passed.append(f"{_SOURCE} ({check_source(run, source)} documents)")
    return result


def _verify_pair(run: StoredRun, pair: StoredPair, given: TokenVocabulary | None) -> dict[str, str]:
    """Returns the checks that could not be made."""
    record, described = pair.record, run.described(pair.key)
    vocab_size, eod_id = (None, None) if given is None else (len(given), given.eod_id)
    why = "there is no manifest; pass --tokenizer" if given is None else "the tokenizer has no EOD"
    if record and described:
        if given is not None and described["fingerprint"] not in (None, given.tokenizer.fingerprint):
            raise InputError(f"{redact(pair.address)} was made with {described['tokenizer']}, not with this tokenizer.")
        pair_checks.check_index_files(pair)
        pair_checks.check_file(run.places.provenance(pair.name), record["provenance"])
        vocab_size, eod_id = described["vocab_size"] or vocab_size, record["promises"]["eod_id"]
        why = "the run holds text" if run.holds_text else "the run did not promise it"
        if "follows" in described:  # Its values are no ids.
            pair_checks.check_data(pair)
            return {}
    if vocab_size is not None:
        pair_checks.check_ids(pair.dataset, vocab_size)
    if eod_id is not None:
        pair_checks.check_eod(pair, eod_id, record["promises"] if record else None)
    if record:
        pair_checks.check_data(pair)
    return {check: why for check, needs in ((_RANGE, vocab_size), (_EOD, eod_id)) if needs is None}


def _check_listing(run: StoredRun) -> None:
    """Every pair of a run has its provenance, so that folder is a second list of them."""
    assert run.manifest
    listed = {pair["name"] for pair in run.manifest["pairs"]}
    for name in writer_of(run.manifest).own_shards(run.places.stem, run.places.recorded_shards()):
        if name not in listed:
            raise damaged(run.places, f"it does not list the pair {name}")


def _check_counts(run: StoredRun) -> None:
    assert run.manifest
    name = redact(run.places.manifest)
    for pair in run.pairs:
        held = (pair.dataset.num_documents, pair.num_sequences, pair.dataset.num_tokens)
        if pair.record and held != (pair.record["documents"], pair.record["sequences"], pair.record["tokens"]):
            raise InputError(f"{name} gives other counts for {pair.name} than its index does. One has been changed.")
    for key, counts in run.manifest["counts"].items():
        records = [record for record in run.manifest["pairs"] if record["key"] == key]
        stored = None if UNTRACED_ROWS in counts["other"] else _documents_held(run, records)
        stored = counts["written"] if stored is None else stored
        dropped = sum(counts["dropped"].values())
        if stored != counts["written"] or counts["records_read"] != stored + dropped:
            raise InputError(
                f"The counts of {key!r} in {name} do not add up: {counts['records_read']:,} records were read, "
                f"{stored:,} written and {dropped:,} dropped. Write the run again."
            )


def _documents_held(run: StoredRun, records: list[Pair]) -> int | None:
    """The source documents in the pairs of one key, or None if that cannot be compared with the count written."""
    assert run.manifest
    described = run.manifest["run"]
    packed = any(split["packing"] for reading in described["readings"] for split in reading["splits"].values())
    if not (packed or any(record["promises"]["packed_length"] for record in records)):
        return sum(record["documents"] for record in records)
    # A merge may have counted packed rows as documents. It is never repeatable, and never makes numbered shards.
    numbered = any(re.search(rf"_\d{{5,}}_{re.escape(r['key'])}_[a-z]+$", r["name"]) for r in records)
    if not (run.is_whole and (described["repeatable"] or (numbered and len(records) > 1))):
        return None
    held = missing = 0
    for pair in (pair for pair in run.pairs if pair.key == records[0]["key"]):
        if pair.record and not pair.record["promises"]["packed_length"]:
            held += pair.record["documents"]
            continue
        for rows in pair.provenance():  # A document's last piece tells how long it is; the others may be anywhere.
            last, offsets, tokens = (np.asarray(rows[name]) for name in ("last", "offset", "tokens"))
            held += int(last.sum())
            missing += int((offsets + tokens)[last].sum() - tokens.sum())
    if missing and not any(
        what.startswith("packed rows dropped") for what in run.manifest["counts"][records[0]["key"]]["other"]
    ):
        raise damaged(run.places, "its pairs hold only parts of some documents")
    return held
