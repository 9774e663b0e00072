"""Measure how well tokenizers compress each corpus, and what they lose of it.

Each --input is a corpus. NAME=PATH labels one, and paths with the same label count together.
cc100-en, cc100-zh-Hans and so on are the languages of the Hub dataset eson/cc100-samples.

examples:
  databundle compare --input corpus.jsonl --tokenizers 20B gpt2
  databundle compare --input en=english/ ja='ja/*.zst' --tokenizers 20B gpt2 --baseline gpt2 --plot rates.png
  databundle compare --input crawl/ --tokenizers 20B --sample-size 20k --output-format csv
"""

import argparse
import os
import re
from collections.abc import Sequence

from databundle.base.addresses import redact
from databundle.base.errors import UsageError
from databundle.scripts.input_options import add_input_arguments, load_input
from databundle.scripts.tokenizer_options import TOKENIZER_HELP

_LABELLED = re.compile(r"([^=/,]+)=(.+)", re.DOTALL)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --input [NAME=]PATH... --tokenizers NAME... [options]"
    add = parser.add_argument_group("tokenizers").add_argument
    add("--tokenizers", "--tokenizer", nargs="+", action="extend", required=True, metavar="NAME", help=TOKENIZER_HELP)
    add("--baseline", metavar="NAME", help="the tokenizer whose sequence length counts as 1 (default: the first)")
    add("--special-tokens", action="store_true", help="also count what a tokenizer adds, such as [CLS] and [SEP]")
    add(
        "--special-strings",
        choices=("match", "text"),
        default="match",
        help="text that spells a special token becomes that token (the default), or stays text",
    )
    add = parser.add_argument_group("large corpora").add_argument
    add("--sample-size", metavar="N", help="estimate from N documents of each corpus, such as 20k")
    add("--seed", type=int, metavar="N", help="for --sample-size (default: 0)")
    add("--workers", "--num-proc", type=int, metavar="N", help="cores to use (default: all)")
    add = parser.add_argument_group("output").add_argument
    add("--output-format", choices=("table", "markdown", "csv", "json"), default="table")
    add("--plot", metavar="FILE", help="also draw a chart, as .png, .svg or .pdf")
    add_input_arguments(parser)
    named = next(action for action in parser._actions if action.dest == "input")
    named.help = "files, folders, globs, URLs, hf:NAME[:CONFIG] or cc100-LANGUAGE; NAME=PATH labels a corpus"
    named.required = True


def run(args: argparse.Namespace) -> None:
    from databundle import compare
    from databundle.analysis.charts import format_of

    if len(set(args.json_keys)) > 1:
        raise UsageError("compare measures one key. Run it once for each of the --json-keys.")
    if args.seed is not None and args.sample_size is None:
        raise UsageError("--seed has no use without --sample-size.")
    if args.plot is not None:
        format_of(args.plot)
    comparison = compare(
        {label: load_input(args, paths) for label, paths in _corpora(args.input).items()},
        [name for word in args.tokenizers for name in ([word] if os.path.exists(word) else word.split(","))],
        baseline=args.baseline,
        field_name=args.json_keys[0],
        special_tokens=args.special_tokens,
        special_strings=args.special_strings,
        sample_size=args.sample_size,
        seed=args.seed or 0,
        num_proc=args.workers,
    )
    print(comparison.to_text(args.output_format))
    if args.plot is not None:
        comparison.plot(args.plot)


def _corpora(values: Sequence[str]) -> dict[str, list[str]]:
    corpora: dict[str, list[str]] = {}
    for value in dict.fromkeys(values):
        # Folders such as lang=en are common, so a path that exists is taken as it is.
        named = None if os.path.lexists(re.split("[/,]", value)[0]) else _LABELLED.fullmatch(value)
        corpora.setdefault(named[1] if named else redact(value), []).append(named[2] if named else value)
    return corpora
