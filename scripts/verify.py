"""Check any Megatron pair, ours or not, and say which checks were skipped.

examples:
  databundle verify out/web
  databundle verify out/web --source
  databundle verify theirs_text_document.bin --tokenizer gpt2
"""

from __future__ import annotations

import argparse

from databundle.base.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prefix", metavar="PREFIX", help="a run's --output-prefix, or one pair's path")
    parser.add_argument("--tokenizer", metavar="NAME", help="with no manifest, enables the id and EOD checks")
    parser.add_argument("--source", action="store_true", help="encode a sample of the source again, and compare")


def run(args: argparse.Namespace) -> None:
    from databundle import verify
    from databundle.scripts.replay import replay
    from databundle.tools.stored_run import StoredRun

    result = verify(
        args.prefix, tokenizer=args.tokenizer, source=replay(StoredRun.open(args.prefix)) if args.source else None
    )
    lines = [f"ok       {check}" for check in result.passed]
    lines += [f"skipped  {check}: {reason}" for check, reason in result.skipped.items()]
    print(printable("\n".join([*lines, f"{result.pairs} pair{'s' * (result.pairs > 1)} verified."])))
