"""Chooses the EOD and padding ids of a field, and records the choice on its vocabulary."""

from databundle.base.errors import UsageError
from databundle.base.terminal import log
from databundle.recipe.recipe import recipe_of
from databundle.tables.bundle import DataBundle
from databundle.tokenizers import TokenVocabulary
from databundle.tokenizers.loading import id_of
from databundle.vocab.vocabulary import Vocabulary


def choose_eod_id(bundle: DataBundle, field_name: str, eod_token: str | int | None) -> int:
    """The given token, else the one that the field's vocabulary has."""
    vocab = bundle.vocabs.get(field_name)
    if eod_token is not None:
        return _id_in(vocab, field_name, eod_token)
    if not isinstance(vocab, TokenVocabulary):
        raise UsageError(
            f"{field_name!r} has no tokenizer to take the EOD from. Put Tokenize first, or pass eod_token."
        )
    if vocab.eod_id is None:
        raise UsageError(
            f"The tokenizer {vocab.tokenizer.name} has no EOS, SEP or <|endoftext|> to end documents with. "
            "Name a token with --eod-token, or pass --no-append-eod."
        )
    return vocab.eod_id


def choose_pad_id(bundle: DataBundle, field_name: str, pad_token: str | int | None) -> int:
    """The given token, else the configured one, else <|padding|>, else the EOD with a warning."""
    vocab = bundle.vocabs.get(field_name)
    known = [recipe_of(dataset).schema.get(field_name) for dataset in bundle.datasets.values()]
    ends = [field.eod for field in known if field and field.eod is not None]
    if isinstance(vocab, TokenVocabulary) and vocab.eod_id is not None:
        ends.append(vocab.eod_id)
    if pad_token is not None:
        pad_id = _id_in(vocab, field_name, pad_token)
    elif vocab is not None and vocab.padding_idx is not None:
        pad_id = vocab.padding_idx
    elif ends:
        pad_id = ends[0]
    else:
        raise UsageError(
            f"{field_name!r} has neither a padding token nor an EOD to pad with. Name one with --pad-token."
        )
    has_labels = all(field and field.train_on for field in known)  # They mask the padding by its position.
    if pad_token is None and pad_id in ends[:1] and not has_labels:
        log.warning("Padding with the EOD (id %d), which trainers will not mask. --pad-token names another.", pad_id)
    if isinstance(vocab, TokenVocabulary):
        bundle.vocabs[field_name] = TokenVocabulary(vocab.tokenizer, vocab.eod_id, pad_id)
    return pad_id


def _id_in(vocab: Vocabulary | None, field_name: str, token: str | int) -> int:
    if isinstance(vocab, TokenVocabulary):
        return id_of(vocab.tokenizer, token)
    if isinstance(token, str):
        if vocab is None:
            raise UsageError(f"{field_name!r} has no vocabulary to look {token!r} up in. Give the token's id.")
        if token not in vocab:
            raise UsageError(f"The vocabulary of {field_name!r} has no word {token!r}. Add it with add_word.")
        return vocab[token]
    size = 2**31 if vocab is None else len(vocab)
    if not 0 <= token < size:
        raise UsageError(f"The ids of {field_name!r} must be from 0 to {size - 1}, not {token}.")
    return int(token)
