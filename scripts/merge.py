"""Join runs or pairs, in the order given, as if one run had read all their documents.

example:
  databundle merge out/books out/web --output-prefix out/all
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prefixes", nargs="+", metavar="PREFIX", help="a run's --output-prefix, or one pair's path")
    parser.add_argument("--output-prefix", required=True, metavar="PREFIX", help="where the joined run goes")
    parser.add_argument("--overwrite", action="store_true", help="replace earlier output")


def run(args: argparse.Namespace) -> None:
    from databundle import merge

    print(merge(args.prefixes, args.output_prefix, overwrite=args.overwrite, command=["databundle", *args.argv]))
