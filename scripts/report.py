"""Describe a run in one HTML page that needs no network, and point out what looks wrong.

examples:
  databundle report out/web
  databundle report out/web --output web.html
  databundle report theirs_text_document.bin --tokenizer gpt2
"""

import argparse

from databundle.base.addresses import redact
from databundle.base.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prefix", metavar="PREFIX", help="a run's --output-prefix, or one pair's path")
    parser.add_argument("--output", metavar="FILE", help="a path or URL (default: PREFIX.meta/report.html)")
    parser.add_argument("--tokenizer", metavar="NAME", help="for shards that have no manifest")


def run(args: argparse.Namespace) -> None:
    from databundle import write_report

    print(printable(redact(write_report(args.prefix, args.output, tokenizer=args.tokenizer))))
