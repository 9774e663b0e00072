"""Write Megatron-LM and GPT-NeoX settings that mix several runs.

As in Megatron, a weight goes before its prefix. With no weights, the runs count by their tokens.

example:
  databundle blend 0.7 out/web 0.3 out/books --output-prefix out/mix --total-tokens 300B
"""

import argparse
import contextlib
from collections.abc import Sequence
from typing import Any

from databundle.base.errors import UsageError
from databundle.base.quantities import parse_count
from databundle.base.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="[WEIGHT] PREFIX")
    parser.add_argument(
        "--output-prefix", default="blend", metavar="PREFIX", help="writes PREFIX.meta/ (default: blend)"
    )
    parser.add_argument("--total-tokens", metavar="TOKENS", help="the length of the job, to show each source's epochs")


def run(args: argparse.Namespace) -> None:
    from databundle.tools.blending import write_blend

    total = None if args.total_tokens is None else parse_count(args.total_tokens, "--total-tokens")
    result, usage = write_blend(_weighted(args.sources), args.output_prefix, total)
    lines = [f"{'Share':>7}{'Tokens':>19}{'Epochs' if total else '':>9}  Source"]
    for source in result.sources:
        epochs = "" if source.epochs is None else f"{source.epochs:,.2f}"
        lines.append(f"{source.share:>7.1%}{source.tokens:>19,}{epochs:>9}  {source.prefix}")
    print(printable("\n".join([*lines, "", usage])))


def _weighted(words: Sequence[str]) -> Any:
    weights = []
    for word in words[::2]:
        with contextlib.suppress(ValueError):
            weights.append(float(word))
    prefixes = words[1::2] if weights else words
    if weights and 2 * len(weights) != len(words):
        raise UsageError("Give every prefix a weight, or none: databundle blend 0.7 out/web 0.3 out/books")
    if len(set(prefixes)) < len(prefixes):
        raise UsageError("A prefix is given twice. Give it once, with a larger weight.")
    return dict(zip(prefixes, weights, strict=True)) if weights else prefixes
