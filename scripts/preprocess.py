"""Turn a corpus into shards for a trainer. The same command resumes an interrupted run.

examples:
  databundle preprocess --input enwik8.zip --tokenizer 20B
  databundle preprocess --input 'data/*.jsonl.zst' --tokenizer gpt2 --output-prefix out/web --ftfy
  databundle preprocess --input data/ --tokenizer 20B --split 98,1,1 --shuffle --shard-size 100M
  databundle preprocess --input crawl/ --tokenizer 20B --keep-languages en --filter gopher-quality --dedup near
"""

from __future__ import annotations

if __name__ == "__main__":  # Ahead of the imports, during which Ctrl-C would print a traceback.
    from databundle.scripts.main import start

    start("preprocess")

import argparse
from collections.abc import Iterable
from typing import TYPE_CHECKING

from databundle.base.errors import UsageError
from databundle.scripts import compat
from databundle.scripts.curation_options import Curation, add_curation_arguments
from databundle.scripts.input_options import add_input_arguments, default_prefix, load_input
from databundle.scripts.tokenizer_options import (
    TOKENIZER_HELP,
    add_tokenizer_arguments,
    flags_for_tokens,
    pads,
    shaping_pipes,
    token_pipes,
)

if TYPE_CHECKING:
    from databundle.pipes import Pipe
    from databundle.tables.bundle import DataBundle

IDS = "input_ids"
_ROW_FORMATS = ("parquet", "jsonl")
_FORMATS = ("megatron", *_ROW_FORMATS, "nanogpt", "llmc", "olmo", "nanotron")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --input PATH... --tokenizer NAME [--output-prefix PREFIX] [options]"
    add = parser.add_argument_group("output").add_argument
    add("--output-prefix", metavar="PREFIX", help="a path or URL (default: the input's name, in this folder)")
    add(
        "--output-format",
        choices=_FORMATS,
        default="megatron",
        metavar="FORMAT",
        help=f"{', '.join(_FORMATS)} (default: megatron); with no --tokenizer, parquet and jsonl hold the text",
    )
    add("--columns", nargs="+", default=[], metavar="KEY", help="for parquet and jsonl: more of the input's fields")
    add("--overwrite", action="store_true", help="start afresh, and replace earlier output")
    add("--incremental", action="store_true", help="add the input's new files to finished output, as new shards")
    add("--dry-run", action="store_true", help="show what would be read and its first documents; write nothing")
    add("--workers", "--num-proc", type=int, metavar="N", help="cores to use (default: all)")
    add_input_arguments(parser)
    add_tokenizer_arguments(parser)

    add = parser.add_argument_group("repairing text").add_argument
    add("--ftfy", action="store_true", help="apply ftfy.fix_text first")
    add("--ftfy-profile", choices=("default", "encoding"), help="encoding repairs mojibake only; implies --ftfy")
    add_curation_arguments(parser)

    add = parser.add_argument_group("arranging for training, done in this order").add_argument
    add("--split", metavar="SHARES", help="train,valid,test, such as 98,1,1, by a hash of the text")
    add("--shuffle", action="store_true", help="shuffle documents across the whole corpus")
    add("--seed", type=int, metavar="N", help="for --split and --shuffle (default: 0)")
    add("--pack", choices=("concat", "best-fit"), help="make rows of exactly --seq-length tokens")
    add("--seq-length", type=int, metavar="N", help="the length of a packed row")
    add("--shard-size", metavar="TOKENS", help="write several pairs of at most this size, such as 100M")

    add = parser.add_argument_group("many machines").add_argument
    add("--executor", choices=("local", "ray"), default="local", help="where the work runs (default: local)")
    add("--ray-address", metavar="HOST:PORT", help="a cluster to join (default: start Ray here)")
    add("--rank", type=int, metavar="R", help="do share R, from 0, of a job array")
    add("--world-size", type=int, metavar="W", help="the number of shares")
    add("--finish", action="store_true", help="check that all W shares are done, and finish the output")
    compat.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from databundle import write
    from databundle.scripts import preview

    conventions = compat.translate(args)
    _refuse_contradictions(args)
    prefix = args.output_prefix or default_prefix(args)
    curation = Curation(args)
    wanted = {"columns": curation.not_scored(args.columns), "optional_columns": curation.columns}
    bundle = load_input(args, output_prefix=prefix, **wanted, **conventions.load_options)
    has_tokenizer = bool(conventions.tokenizer or args.tokenizer)
    fields: dict[str, str] | list[str]
    stored_ids = _field_of_ids(bundle, args, has_tokenizer=has_tokenizer)
    if args.dry_run:
        for line in preview.dry_run(bundle, [*([stored_ids] if stored_ids else args.json_keys), *curation.columns]):
            print(line)
        return
    if stored_ids:
        pipes, hashed, ids = _pipes_for_ids(bundle, args, curation, stored_ids), stored_ids, stored_ids
        fields = [stored_ids]
    elif not has_tokenizer and args.output_format in _ROW_FORMATS:
        fields = list(dict.fromkeys(args.json_keys))
        pipes, hashed, ids = _pipes_without_tokenizer(args, conventions, curation, fields), fields[0], fields[0]
    else:
        keys = list(dict.fromkeys(args.json_keys))
        names = {key: _unused(IDS if len(keys) == 1 else f"{key}_{IDS}", key, bundle) for key in keys}
        pipes, hashed, ids = _pipes_for_text(args, conventions, curation, names), keys[0], names[keys[0]]
        fields = names
    for pipe in pipes:
        pipe.process(bundle)
    for pipe in _arranging_pipes(args, hashed, ids, bundle):
        pipe.process(bundle)
    preview.announce(bundle)
    preview.warn_of_absent_fields(bundle, curation.columns)
    passed_on = ("columns", "overwrite", "incremental", "executor", "ray_address", "rank", "world_size")
    options = {name: getattr(args, name) for name in passed_on}
    command = ["databundle", *args.argv]
    written = write(
        bundle, prefix, args.output_format, fields=fields, num_proc=args.workers, command=command, **options
    )
    print(
        written or f"Share {args.rank} is done. When all {args.world_size} are, run with --finish in place of --rank."
    )


def _refuse_contradictions(args: argparse.Namespace) -> None:
    contradictions = {
        "Name the corpus with --input.": not args.input,
        "--columns needs --output-format parquet or jsonl, as the others hold ids alone.": (
            args.columns and args.output_format not in _ROW_FORMATS
        ),
        "--seed has no use without --split or --shuffle.": args.seed is not None and not (args.split or args.shuffle),
        "--pack and --seq-length go together. To cut documents instead, use --max-length.": (
            bool(args.pack) != (args.seq_length is not None)
        ),
        "--pack fills rows with documents and --pad with padding. Choose one.": args.pack and pads(args),
        "--pack takes one key, as packed rows of several would not match.": args.pack and len(args.json_keys) > 1,
        "--finish is a step of its own, after every --rank.": args.finish and args.rank is not None,
        "--finish needs the job array's --world-size.": args.finish and args.world_size is None,
        "--world-size needs --rank or --finish.": args.world_size is not None and args.rank is None and not args.finish,
    }
    for message, applies in contradictions.items():
        if applies:
            raise UsageError(message)


def _field_of_ids(bundle: DataBundle, args: argparse.Namespace, *, has_tokenizer: bool) -> str | None:
    """The field of shards or of a saved bundle that is written as it is. None if there is text to tokenize."""
    from databundle.recipe.recipe import recipe_of

    recipes = [recipe_of(dataset) for dataset in bundle.datasets.values()]
    if not recipes or (recipes[0].origin.arguments or {}).get("format") not in ("megatron", "bundle"):
        return None
    schema, keys = recipes[0].schema, args.json_keys
    ids = [name for name, field in schema.items() if field.holds_ids or name in bundle.vocabs or name == IDS]
    if all(key in schema and key not in ids for key in keys) and (has_tokenizer or not ids):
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
        if pad is None and args.output_format in _ROW_FORMATS and isinstance(vocab, TokenVocabulary):
            pad = vocab.eod_id if vocab.pad_id is None else None  # No padding is stored, so it needs no warning.
        pipes.append(Pack(args.seq_length, args.pack, pad, field_name=ids))
    if args.shard_size is not None:
        pipes.append(Shard(args.shard_size))
    return pipes
