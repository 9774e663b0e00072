"""verify: every check that a pair, its manifest and the given options allow."""

from dataclasses import dataclass, field

from databundle.addresses import redact
from databundle.bundle import DataBundle
from databundle.errors import InputError, UsageError
from databundle.shards import checks
from databundle.shards.source_check import check_source
from databundle.shards.stored import Prefix, StoredPair, StoredRun
from databundle.terminal import progress_bar
from databundle.tokenizers import Tokenizer, TokenVocabulary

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
        checks.check_index(pair.dataset)
    with progress_bar(sum(pair.dataset.num_tokens for pair in run.pairs), "verifying", unit=" tokens") as bar:
        for pair in run.pairs:
            result.skipped |= _verify_pair(run, pair, given)
            bar.update(pair.dataset.num_tokens)
    if run.manifest:
        for name, record in run.manifest["sidecars"].items():
            checks.check_file(run.places.sidecar(name), record)
        _check_counts(run)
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
        checks.check_file(pair.address + ".idx", record["idx"])
        checks.check_file(run.places.provenance(pair.name), record["provenance"])
        vocab_size, eod_id = described["vocab_size"] or vocab_size, record["promises"]["eod_id"]
        why = "the run did not promise it"
    if vocab_size is not None:
        checks.check_ids(pair.dataset, vocab_size)
    if eod_id is not None:
        checks.check_eod(pair, eod_id, record["promises"] if record else None)
    if record:
        checks.check_data(pair, record["bin"])
    return {check: why for check, needs in ((_RANGE, vocab_size), (_EOD, eod_id)) if needs is None}


def _check_counts(run: StoredRun) -> None:
    assert run.manifest
    name = redact(run.places.manifest)
    for pair in run.pairs:
        held = (pair.dataset.num_documents, len(pair.dataset), pair.dataset.num_tokens)
        if pair.record and held != (pair.record["documents"], pair.record["sequences"], pair.record["tokens"]):
            raise InputError(f"{name} gives other counts for {pair.name} than its index does. One has been changed.")
    for key, counts in run.manifest["counts"].items():
        records = [record for record in run.manifest["pairs"] if record["key"] == key]
        splits = [split for reading in run.manifest["run"]["readings"] for split in reading["splits"].values()]
        packed = any(split["packing"] for split in splits)  # Then the stored documents are rows.
        stored = counts["written"] if packed else sum(record["documents"] for record in records)
        dropped = sum(counts["dropped"].values())
        if stored != counts["written"] or counts["records_read"] != stored + dropped:
            raise InputError(
                f"The counts of {key!r} in {name} do not add up: {counts['records_read']:,} records were read, "
                f"{stored:,} written and {dropped:,} dropped. Write the run again."
            )
