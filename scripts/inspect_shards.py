"""Show a run's counts and lengths, or decode one document and say where it came from.

Documents and tokens are numbered from 0. PREFIX may be one pair, as a trainer's log names it.
In a conversation, --doc marks what is learned.

examples:
  databundle inspect out/web
  databundle inspect out/web --doc 17
  databundle inspect out/web --dropped "exact duplicate"
  databundle inspect out/web_train_00003_text_document --token-offset 52000000 --json
"""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from databundle.base.errors import UsageError
from databundle.base.terminal import printable

_IDS_SHOWN = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prefix", metavar="PREFIX", help="a run's --output-prefix, or one pair's path")
    parser.add_argument("--doc", type=int, metavar="N", help="show this document")
    parser.add_argument("--token-offset", type=int, metavar="K", help="show the text around this token")
    parser.add_argument(
        "--dropped",
        nargs="?",
        const="",
        metavar="REASON",
        help="count the dropped documents, or show some for a reason",
    )
    parser.add_argument(
        "--benchmarks", action="store_true", help="list the items that --decontaminate found, and those too short"
    )
    parser.add_argument("--tokenizer", metavar="NAME", help="to decode shards that have no manifest")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")


def run(args: argparse.Namespace) -> None:
    from databundle import inspect_shards

    if args.benchmarks:
        _show_benchmarks(args)
        return
    if args.dropped is not None:
        _show_dropped(args)
        return
    found = inspect_shards(args.prefix, document=args.doc, token_offset=args.token_offset, tokenizer=args.tokenizer)
    if pages := [span for span in found.get("sources", ()) if span["unit"] == "page"]:
        _add_titles(pages, args.prefix)
    if args.json:
        print(json.dumps(found))
    else:
        print(printable("\n".join(_figures(found) if "pairs" in found else _document(found))))


def _show_dropped(args: argparse.Namespace) -> None:
    from databundle.scripts.show_dropped import dropped_lines, find_dropped

    if args.doc is not None or args.token_offset is not None:
        raise UsageError("--dropped goes with neither --doc nor --token-offset, which show what was written.")
    found = find_dropped(args.prefix, args.dropped)
    print(json.dumps(found) if args.json else printable("\n".join(dropped_lines(found, args.prefix))))


def _show_benchmarks(args: argparse.Namespace) -> None:
    from databundle.scripts.show_benchmarks import benchmark_lines, find_benchmarks

    if args.doc is not None or args.token_offset is not None or args.dropped is not None:
        raise UsageError("--benchmarks goes with none of --doc, --token-offset and --dropped.")
    found = find_benchmarks(args.prefix)
    print(json.dumps(found) if args.json else printable("\n".join(benchmark_lines(found))))


def _add_titles(pages: list[dict[str, Any]], prefix: str) -> None:
    from databundle.arrays.batch import Source
    from databundle.loaders.titles import find_titles
    from databundle.tools.stored_run import StoredRun

    manifest = StoredRun.open(prefix).manifest
    places = [(Source(span["file"], span["member"], span["unit"]), span["line"]) for span in pages]
    titles = find_titles(set(places), manifest["run"]["readings"] if manifest else [])
    for span, place in zip(pages, places, strict=True):
        if place in titles:
            span["title"] = titles[place]


def _figures(found: dict[str, Any]) -> Iterator[str]:
    for name in ("documents", "sequences", "tokens"):
        yield f"{name.capitalize():<11}{found[name]:,}"
    if "learned_tokens" in found:
        yield f"{'Learned':<11}{found['learned_tokens']:,} ({found['learned_share']:.1%})"
    yield f"{'Dtype':<11}{found['dtype']}"
    lacking = "none: this is text, and each byte counts as a token" if "holds" in found else "unknown"
    yield f"{'Tokenizer':<11}{found['tokenizer'] or lacking}"
    yield f"{'Lengths':<11}" + ", ".join(f"{name} {length:,}" for name, length in found["document_lengths"].items())
    for pair in found["pairs"]:
        yield f"{'Pair':<11}{pair['path']}: documents {pair['documents']:,}, tokens {pair['tokens']:,}"


def _document(found: dict[str, Any]) -> Iterator[str]:
    from databundle.arrays.batch import Source

    position = found["position"]
    excerpt = found.get("excerpt", {"position": 0, "document_tokens": len(found["ids"])})
    yield f"Document {found['document']} of {found['path']}"
    size = f"{excerpt['document_tokens']:,} tokens from offset {found['token_offset']:,}"
    if position is None:
        yield size
    else:
        token = found["ids"][position - excerpt["position"]]
        yield f"{size}; the token asked for is its number {position:,}, id {token}"
    for span in found["sources"]:
        first, last = span["position"], span["position"] + span["tokens"] - 1
        place = Source(span["file"], span["member"], span["unit"]).place(span["line"])
        place += f" ({span['title']})" if "title" in span else ""
        mark = "  <- here" if position is not None and first <= position <= last else ""
        yield f"Tokens {first:,} to {last:,} from {place}{mark}"
    if found["padding"]:
        yield f"The last {found['padding']:,} tokens are padding."
    if not found["sources"]:
        yield "Its source is not recorded."
    yield ""
    if found["text"] is None:
        more = "--doc with --json" if "excerpt" in found else "--json"
        yield f"{found['ids'][:_IDS_SHOWN]}\n\nPass --tokenizer to see the text, or {more} for all the ids."
    elif found["context"]:
        yield "{}[[{}]]{}\n\nThat is the text around the token; --doc shows the whole document.".format(
            *found["context"]
        )
    elif "stretches" in found:
        yield from _conversation(found["stretches"])
    else:
        yield found["text"]


def _conversation(stretches: list[dict[str, Any]]) -> Iterator[str]:
    """The marks stand in a margin, where no message can imitate them."""
    for stretch in stretches:
        for line in filter(None, stretch["text"].replace("\n", "↵\n").split("\n")):
            yield f"{'+' if stretch['learned'] else ' '} | {line}"
    learned = sum(stretch["tokens"] for stretch in stretches if stretch["learned"])
    total = sum(stretch["tokens"] for stretch in stretches)
    yield f"\n+ marks what is learned: {learned:,} of {total:,} tokens. ↵ is a newline."
