"""Check any Megatron pair, ours or not, and say which checks were skipped.

examples:
  databundle verify out/web
  databundle verify out/web --source
  databundle verify theirs_text_document.bin --tokenizer gpt2
"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from databundle.base.errors import UsageError
from databundle.base.terminal import printable

if TYPE_CHECKING:
    from databundle.tables.bundle import DataBundle


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prefix", metavar="PREFIX", help="a run's --output-prefix, or one pair's path")
    parser.add_argument("--tokenizer", metavar="NAME", help="with no manifest, enables the id and EOD checks")
    parser.add_argument("--source", action="store_true", help="encode a sample of the source again, and compare")


def run(args: argparse.Namespace) -> None:
    from databundle import verify

    result = verify(args.prefix, tokenizer=args.tokenizer, source=_source_of(args.prefix) if args.source else None)
    lines = [f"ok       {check}" for check in result.passed]
    lines += [f"skipped  {check}: {reason}" for check, reason in result.skipped.items()]
    print(printable("\n".join([*lines, f"{result.pairs} pair{'s' * (result.pairs > 1)} verified."])))


def _source_of(prefix: str) -> DataBundle:
    """The input and the pipes that the manifest describes."""
    from databundle import DataBundle, pipes
    from databundle.loaders import load
    from databundle.store.manifest import damaged
    from databundle.tokenizers import TokenVocabulary
    from databundle.tools.stored_run import StoredRun

    stored, source = StoredRun.open(prefix), DataBundle()
    if not stored.manifest:
        return source
    keys = stored.manifest["run"]["keys"]
    vocabularies = {key["field"]: stored.vocabulary(name) for name, key in keys.items()}
    for number, reading in enumerate(stored.manifest["run"]["readings"]):
        if reading["load"] is None or any(pipe["pipe"] not in pipes.__all__ for pipe in reading["pipes"]):
            raise UsageError("Only Python can rebuild this run's input: call databundle.verify(prefix, source=bundle).")
        try:
            bundle = load(**reading["load"], on_error="skip", max_errors=2**62)
            for step in (step for step in reading["pipes"] if step["pipe"] != "Split"):
                arguments = dict(step["arguments"])
                if isinstance(vocabulary := vocabularies.get(arguments.get("new_field_name", "")), TokenVocabulary):
                    arguments["tokenizer"] = vocabulary.tokenizer
                getattr(pipes, step["pipe"])(**arguments).process(bundle)
        except (KeyError, TypeError, AttributeError) as error:  # Only `load` and the pipes know their arguments.
            raise damaged(stored.places, f"run.readings[{number}] cannot be rebuilt ({error!r})") from error
        for split in bundle.datasets.keys() & reading["splits"] or bundle.datasets:
            source.set_dataset(bundle.datasets[split], f"{number} {split}")
    return source
