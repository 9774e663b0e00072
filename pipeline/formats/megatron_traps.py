"""What to tell whoever trains on finished output: the traps in the trainers that this output would spring."""

from collections.abc import Mapping, Sequence

from databundle.base.addresses import redact
from databundle.base.terminal import log
from databundle.formats.megatron_settings import (
    Weighted,
    full_validation_name,
    is_padded,
    warn_of_unknown_splits,
    weighted_by_tokens,
)
from databundle.store.conversations import label_keys, leading_keys, needs_labels
from databundle.store.manifest import Manifest, Pair, Places
from databundle.store.vocabularies import stored_vocabulary
from databundle.tokenizers import TokenVocabulary

_MOST_PAIRS_FOR_NEOX = 254
_LONG_FOR_ONE_DOCUMENT = 1_000_000


def warn_of_trainer_traps(places: Places, manifest: Manifest) -> None:
    """Log all that a trainer would do wrong with a finished run."""
    if any(pair["sequences"] == 1 and pair["tokens"] > _LONG_FOR_ONE_DOCUMENT for pair in manifest["pairs"]):
        log.info(
            "A pair holds one sequence, which trainers cannot split or shuffle. --split-docs or --pack makes more."
        )
    keys = leading_keys(manifest["run"])
    warn_of_unknown_splits([pair["split"] for pair in manifest["pairs"]])
    for key in keys:
        warn_of_many_pairs(weighted_by_tokens(places, manifest, key), places.sidecar(full_validation_name(keys, key)))
        warn_of_padding(places, manifest, key, [pair for pair in manifest["pairs"] if pair["key"] == key])
    if any(map(needs_labels, manifest["run"]["keys"].values())):
        warn_of_unread_labels()
    elif any(pair["promises"]["packed_length"] for pair in manifest["pairs"]):
        log.info(
            "To Megatron a packed row is one document. To keep attention within documents, train with "
            "--reset-attention-mask --reset-position-ids, or on unpacked shards with "
            "--dataloader-inter-document-masking."
        )


def warn_of_unread_labels() -> None:
    log.warning(
        "Only GPT-NeoX reads the pairs of labels. Megatron-LM would learn every token of these conversations: "
        "give its `--sft` the messages as JSON Lines instead."
    )


def warn_of_many_pairs(blends: Mapping[str, Weighted], full_validation_file: str) -> None:
    for role, weighted in blends.items():
        if len(weighted) > _MOST_PAIRS_FOR_NEOX:
            log.warning(
                "GPT-NeoX takes at most %d pairs a split, and %s has %s. "
                "Write with a larger --shard-size, or join them with `databundle merge`.",
                *(_MOST_PAIRS_FOR_NEOX, role, f"{len(weighted):,}"),
            )
    if len(blends["valid"]) > 1:
        log.info("Megatron's --full-validation refuses weights. With that flag, use %s.", redact(full_validation_file))


def warn_of_padding(places: Places, manifest: Manifest, key: str, pairs: Sequence[Pair]) -> None:
    padded = [pair for pair in pairs if is_padded(manifest, pair)]
    if not padded or needs_labels(manifest["run"]["keys"][key]):
        return
    name = redact(places.prefix)
    if isinstance(vocabulary := stored_vocabulary(places, manifest["run"]["keys"][key]), TokenVocabulary):
        tokenizer = vocabulary.tokenizer
        others = (vocabulary.eod_id, tokenizer.eod_id, tokenizer.bos_id, tokenizer.unk_id)
        masked = None if tokenizer.pad_id in (*others, tokenizer.cls_id, tokenizer.sep_id) else tokenizer.pad_id
        for pad_id in {pair["promises"]["pad_id"] for pair in padded} - {masked, None}:
            log.warning(
                "Megatron will train on the padding of %s (id %d): it masks only its tokenizer's pad token, and not "
                "if that is another special token too. %s",
                *(name, pad_id),
                "Give the trainer's tokenizer a pad token of its own and pad with that, or leave the rows unpadded."
                if masked is None
                else f"Pad with {tokenizer.id_to_token(masked)!r} (id {masked}), or make this one the trainer's pad.",
            )
    if key in label_keys(manifest["run"]):
        return
    # Less than a row in each split is what --pack concat leaves.
    row = min(pair["promises"]["packed_length"] or 0 for pair in padded)
    if sum(pair["padding"] for pair in padded) >= row * len({pair["split"] for pair in padded}):
        log.info("GPT-NeoX masks no padding without a label pair. For it, write %s with --pack concat.", name)
