"""Turn a corpus into shards for a trainer. The same command resumes an interrupted run.

examples:
  databundle preprocess --input enwik8.zip --tokenizer 20B
  databundle preprocess --input 'data/*.jsonl.zst' --tokenizer gpt2 --output-prefix out/web --ftfy
  databundle preprocess --input data/ --tokenizer 20B --split 98,1,1 --shuffle --shard-size 100M
  databundle preprocess --input crawl/ --tokenizer 20B --keep-languages en --filter gopher-quality --dedup near
  databundle preprocess --input chats.jsonl --chat --tokenizer Qwen/Qwen2.5-7B-Instruct --output-format parquet
"""

from __future__ import annotations

if __name__ == "__main__":  # Ahead of the imports, during which Ctrl-C would print a traceback.
    from databundle.scripts.main import start

    start("preprocess")

import argparse
from typing import Any

from databundle.base.errors import UsageError
from databundle.scripts import compat
from databundle.scripts.chat_options import add_chat_arguments, check_chat_flags
from databundle.scripts.curation_options import Curation, add_curation_arguments
from databundle.scripts.input_options import add_input_arguments, default_prefix, load_input
from databundle.scripts.preprocess_pipes import ROW_FORMATS, apply_pipes, field_of_ids
from databundle.scripts.tokenizer_options import add_tokenizer_arguments, pads

_FORMATS = ("megatron", *ROW_FORMATS, "nanogpt", "llmc", "olmo", "nanotron")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --input PATH... --tokenizer NAME [--output-prefix PREFIX] [options]"
    main = parser.add_argument_group("the main job")
    add = parser.add_argument_group("running").add_argument
    add("--dry-run", action="store_true", help="show what would be read and its first documents; write nothing")
    add("--overwrite", action="store_true", help="start afresh, and replace earlier output")
    add("--incremental", action="store_true", help="add the input's new files to finished output, as new shards")
    add("--workers", "--num-proc", type=int, metavar="N", help="cores to use (default: all)")
    add_input_arguments(parser, main)

    add = parser.add_argument_group("repairing text").add_argument
    add("--ftfy", action="store_true", help="apply ftfy.fix_text first")
    add("--ftfy-profile", choices=("default", "encoding"), help="encoding repairs mojibake only; implies --ftfy")
    add_curation_arguments(parser)
    add_tokenizer_arguments(parser, main)
    add_chat_arguments(parser)

    add = main.add_argument
    add("--output-prefix", metavar="PREFIX", help="a path or URL (default: the input's name, in this folder)")
    add(
        "--output-format",
        choices=_FORMATS,
        default="megatron",
        metavar="FORMAT",
        help=f"{', '.join(_FORMATS)} (default: megatron); with no --tokenizer, parquet and jsonl hold the text",
    )

    add = parser.add_argument_group("arranging for training, done in this order").add_argument
    add("--split", metavar="SHARES", help="train,valid,test, such as 98,1,1, by a hash of the text")
    add("--shuffle", action="store_true", help="shuffle documents across the whole corpus")
    add("--seed", type=int, metavar="N", help="for --split and --shuffle (default: 0)")
    add("--pack", choices=("concat", "best-fit"), help="make rows of exactly --seq-length tokens")
    add("--seq-length", type=int, metavar="N", help="the length of a packed row")
    add("--shard-size", metavar="TOKENS", help="write several shards of at most this size, such as 100M")
    add("--columns", nargs="+", default=[], metavar="KEY", help="for parquet and jsonl: more of the input's fields")

    add = parser.add_argument_group("many machines").add_argument
    add("--executor", choices=("local", "ray"), default="local", help="where the work runs (default: local)")
    add("--ray-address", metavar="HOST:PORT", help="a cluster to join (default: start Ray here)")
    add("--rank", type=int, metavar="R", help="do share R, from 0, of a job array")
    add("--world-size", type=int, metavar="W", help="the number of shares")
    add("--finish", action="store_true", help="check that all W shares are done, and finish the output")
    compat.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from databundle import write
    from databundle.arrays.conversation import MESSAGES
    from databundle.scripts import preview

    check_chat_flags(args)
    conventions = compat.translate(args)
    _refuse_contradictions(args)
    prefix = args.output_prefix or default_prefix(args)
    wanted: dict[str, Any] = {}
    if args.chat:  # Whichever key they are read from, conversations have one field.
        wanted = {"chat": True, "json_keys": None if args.json_keys == ["text"] else args.json_keys}
        args.json_keys = [MESSAGES]
    curation = Curation(args)
    wanted |= {"columns": curation.not_scored(args.columns), "optional_columns": curation.columns}
    bundle = load_input(args, output_prefix=prefix, **wanted, **conventions.load_options)
    stored_ids = None if args.chat else field_of_ids(bundle, args, conventions)
    if args.dry_run:
        for line in preview.dry_run(bundle, [*([stored_ids] if stored_ids else args.json_keys), *curation.columns]):
            print(line)
        return
    fields = apply_pipes(bundle, args, conventions, curation, stored_ids)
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
            args.columns and args.output_format not in ROW_FORMATS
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
