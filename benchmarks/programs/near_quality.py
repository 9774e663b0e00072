"""Plants edited copies in real text, and prints the recall and precision of our near-deduplication and of datatrove's.

The judge is the true Jaccard similarity of word 5-grams, by a rule for words that is neither side's. A pair is found
if at most one of the two stays. A removal is right if the document has a partner that is similar enough.
"""

import argparse
import json
import math
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from itertools import combinations
from pathlib import Path

DUPLICATE, RELATED = 0.8, 0.5  # Recall counts the pairs from the first similarity, and precision those from the second.
_LONGEST = 2000  # Characters. datatrove is slow, and the noise falls with the number of documents, not their length.


def planted(source: Path, count: int, seed: int) -> list[str]:
    """The starts of some documents, and a copy of every other one with up to 8% of its words replaced, cut or added."""
    chance = random.Random(seed)
    with source.open("rb") as lines:
        starts = dict.fromkeys(json.loads(line)["text"][:_LONGEST] for line in lines)
    texts = [text for text in starts if len(text.split()) >= 50]
    texts = chance.sample(texts, min(count, len(texts)))
    for text in texts[::2]:
        words = re.findall(r"\S+\s*", text)
        for _ in range(round(chance.uniform(0, 0.08) * len(words))):
            at, other = chance.randrange(len(words)), chance.choice(chance.choice(texts).split()) + " "
            words[at : at + 1] = chance.choice([[other], [], [other, words[at]]])
        texts.append("".join(words))
    chance.shuffle(texts)
    return texts


def similarities(texts: list[str]) -> dict[tuple[int, int], float]:
    """Of all the pairs that share a shingle."""
    holders, sizes = defaultdict(list), []
    for number, text in enumerate(texts):
        words = re.findall(r"[^\W_]+", text.lower())
        runs = {tuple(words[start : start + 5]) for start in range(len(words) - 4)}
        sizes.append(len(runs))
        for run in runs:
            holders[run].append(number)
    shared = Counter(pair for numbers in holders.values() for pair in combinations(numbers, 2))
    return {(one, other): both / (sizes[one] + sizes[other] - both) for (one, other), both in shared.items()}


def kept_by_databundle(source: Path) -> set[int]:
    from databundle.loaders import load
    from databundle.pipes import Deduplicate

    return {row["number"] for row in Deduplicate("near").process(load(str(source), columns="number")).datasets["train"]}


def kept_by_datatrove(source: Path) -> set[int]:
    from datatrove.pipeline.writers import JsonlWriter
    from datatrove_minhash import deduplicate

    deduplicate(source, source.parent, JsonlWriter(str(source.parent / "kept"), compression=None))
    lines = [line for path in (source.parent / "kept").iterdir() for line in path.read_bytes().splitlines()]
    return {json.loads(line)["metadata"]["number"] for line in lines}


def _share(outcomes: list[bool]) -> str:
    """With Wilson's interval, which holds near 100% too."""
    good, count, z = sum(outcomes), len(outcomes), 1.96
    middle, margin = good + z * z / 2, z * math.sqrt(good * (count - good) / count + z * z / 4)
    low, high = ((middle + side * margin) / (count + z * z) for side in (-1, 1))
    return f"{good:,} of {count:,}: {good / count:.1%} ({low:.1%} to {high:.1%})"


def _print_row(name: str, kept: set[int], count: int, pairs: dict[tuple[int, int], float]) -> None:
    related = {number for pair, similarity in pairs.items() if similarity >= RELATED for number in pair}
    found = [not kept.issuperset(pair) for pair, similarity in pairs.items() if similarity >= DUPLICATE]
    right = [number in related for number in range(count) if number not in kept]
    print(f"| {name} | {_share(found)} | {_share(right)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", type=Path, help="a JSON Lines file")
    parser.add_argument("python", nargs="?", help="one that has datatrove; without it, only run datatrove on the input")
    parser.add_argument("--documents", type=int, default=4000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.python is None:
        args.input.with_suffix(".kept").write_text(json.dumps(list(kept_by_datatrove(args.input))))
        return
    texts = planted(args.input, args.documents, args.seed)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "planted.jsonl")
        rows = ({"text": text, "number": number} for number, text in enumerate(texts))
        source.write_text("".join(json.dumps(row) + "\n" for row in rows))
        ours = kept_by_databundle(source)
        subprocess.run([args.python, __file__, source], check=True, stdout=sys.stderr)
        theirs = set(json.loads(source.with_suffix(".kept").read_text()))
    pairs = similarities(texts)
    print(f"{len(texts):,} documents. The ranges are for 95% confidence.\n")
    print(f"| Program | Recall, of pairs from {DUPLICATE} | Precision, of removals from {RELATED} |\n|---|--:|--:|")
    _print_row("databundle", ours, len(texts), pairs)
    _print_row("datatrove", theirs, len(texts), pairs)


if __name__ == "__main__":
    main()
