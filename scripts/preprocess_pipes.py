"""The pipes that a `preprocess` command stands for, in their order."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from typing import TYPE_CHECKING

from databundle.base.errors import UsageError
from databundle.scripts import compat
from databundle.scripts.chat_options import chat_pipes
from databundle.scripts.curation_options import Curation
from databundle.scripts.tokenizer_options import TOKENIZER_HELP, flags_for_tokens, shaping_pipes, token_pipes

if TYPE_CHECKING:
    from databundle.pipes import Pipe
    from databundle.tables.bundle import DataBundle

IDS = "input_ids"
ROW_FORMATS = ("parquet", "jsonl")


def apply_pipes(
    bundle: DataBundle,
    args: argparse.Namespace,
    conventions: compat.Conventions,
    curation: Curation,
    stored: str | None,
) -> dict[str, str] | list[str]:
    """Returns the fields to write. `stored` is the result of `field_of_ids`."""
    fields: dict[str, str] | list[str]
    keys = list(dict.fromkeys(args.json_keys))
    if stored:
        pipes, hashed, ids = _pipes_for_ids(bundle, args, curation, stored), stored, stored
        fields = [stored]
    elif not (conventions.tokenizer or args.tokenizer or args.chat) and args.output_format in ROW_FORMATS:
        pipes, hashed, ids = _pipes_without_tokenizer(args, conventions, curation, keys), keys[0], keys[0]
        fields = keys
    else:
        names = {key: _unused(IDS if len(keys) == 1 else f"{key}_{IDS}", key, bundle) for key in keys}
        pipes, hashed, ids = _pipes_for_text(args, conventions, curation, names), keys[0], names[keys[0]]
        fields = names
    for pipe in pipes:
        pipe.process(bundle)
    for pipe in _arranging_pipes(args, hashed, ids, bundle):
        pipe.process(bundle)
    return fields


def field_of_ids(bundle: DataBundle, args: argparse.Namespace, conventions: compat.Conventions) -> str | None:
    """The field of shards or of a saved bundle that is written as it is. None if there is text to tokenize."""
    from databundle.recipe.recipe import recipe_of

    recipes = [recipe_of(dataset) for dataset in bundle.datasets.values()]
    if not recipes or (recipes[0].origin.arguments or {}).get("format") not in ("megatron", "bundle"):
        return None
    schema, keys = recipes[0].schema, args.json_keys
    ids = [name for name, field in schema.items() if field.holds_ids or name in bundle.vocabs or name == IDS]
    if all(key in schema and key not in ids for key in keys) and (conventions.tokenizer or args.tokenizer or not ids):
        return None
    if len(keys) == 1 and keys[0] in ids:
        return str(keys[0])
    made_from_key = [name for name in ids if schema[name].key == keys[0]]
    if len(schema) == len(ids) == 1:
        return ids[0]
    if len(keys) == 1 and len(found := made_from_key or (ids if keys == ["text"] else [])) == 1:
        return found[0]
    raise UsageError(
        f"The bundle's fields are {list(schema)}. With --json-keys, name one that holds ids, "
        "or those that hold text together with a --tokenizer."
    )


def _unused(name: str, key: str, bundle: DataBundle) -> str:
    """A field for the ids of `key`. A saved bundle may have older ones, with counts and promises of their own."""
    while any(dataset.has_field(name) for dataset in bundle.datasets.values()):
        name = f"{key}_{name}"
    return name


def _repairs(args: argparse.Namespace, keys: Iterable[str]) -> dict[str, Pipe]:
    from databundle.pipes import FixText

    fixes = args.ftfy or args.ftfy_profile
    return {key: FixText(args.ftfy_profile or "default", field_name=key) for key in keys if fixes}


def _pipes_without_tokenizer(
    args: argparse.Namespace, conventions: compat.Conventions, curation: Curation, keys: list[str]
) -> list[Pipe]:
    if idle := flags_for_tokens(args):
        raise UsageError(f"{idle[0]} works on tokens. Name a tokenizer with --tokenizer, or leave that flag out.")
    cleaning = curation.text_pipes(keys, list(_repairs(args, keys).values()))
    return [*cleaning, *(pipe for key in keys for pipe in conventions.text_pipes(key))]


def _pipes_for_text(
    args: argparse.Namespace, conventions: compat.Conventions, curation: Curation, names: dict[str, str]
) -> list[Pipe]:
    from databundle import load_tokenizer

    if not (conventions.tokenizer or args.tokenizer):
        raise UsageError(f"Name a tokenizer with --tokenizer: {TOKENIZER_HELP}.")
    tokenizer = conventions.tokenizer or load_tokenizer(args.tokenizer)
    repairs = _repairs(args, names)
    pipes: list[Pipe] = []
    if curation.acts_on_text or args.where:  # Otherwise each key's steps stay together, as stored runs have them.
        pipes, repairs = curation.text_pipes(list(names), list(repairs.values())), {}
    for key, field in names.items():
        pipes += [repairs[key]] if repairs else []
        pipes += conventions.text_pipes(key)
        filters = curation.length_pipes(field)
        if args.chat:
            pipes += chat_pipes(args, tokenizer, field, filters)
        else:
            pipes.append(token_pipes(args, tokenizer, key, field, filters, **conventions.tokenize_options))
    return pipes


def _pipes_for_ids(bundle: DataBundle, args: argparse.Namespace, curation: Curation, ids: str) -> list[Pipe]:
    """For existing ids. Nothing may be known of their EOD, so one is added only when asked for."""
    from databundle import load_tokenizer
    from databundle.tokenizers import TokenVocabulary

    encodes = args.add_bos or args.no_special_tokens or args.special_strings
    if args.ftfy or args.ftfy_profile or encodes or curation.acts_on_text:
        raise UsageError("The input is ids, tokenized already. Drop the flags that act on text.")
    if args.tokenizer:
        given, stored = load_tokenizer(args.tokenizer), bundle.vocabs.get(ids)
        if stored is None:
            bundle.set_vocab(TokenVocabulary(given), ids)
        elif not isinstance(stored, TokenVocabulary) or stored.tokenizer.fingerprint != given.fingerprint:
            raise UsageError(f"These ids were not made with {args.tokenizer}. To change it, start from the text.")
    shaping = shaping_pipes(args, ids, append_eod=args.append_eod or args.eod_token is not None)
    return [*curation.where_pipes(ids), *curation.length_pipes(ids), *shaping]


def _arranging_pipes(args: argparse.Namespace, hashed: str, ids: str, bundle: DataBundle) -> list[Pipe]:
    from databundle.pipes import Pack, Shard, Shuffle, Split
    from databundle.tokenizers import TokenVocabulary

    pipes: list[Pipe] = []
    if args.split is not None:
        pipes.append(Split(args.split, args.seed or 0, field_name=hashed))
    if args.shuffle:
        pipes.append(Shuffle(args.seed or 0))
    if args.pack:
        pad, vocab = args.pad_token, bundle.vocabs.get(ids)
        if pad is None and args.output_format in ROW_FORMATS and isinstance(vocab, TokenVocabulary):
            pad = vocab.eod_id if vocab.pad_id is None else None  # No padding is stored, so it needs no warning.
        pipes.append(Pack(args.seq_length, args.pack, pad, field_name=ids))
    if args.shard_size is not None:
        pipes.append(Shard(args.shard_size))
    return pipes
