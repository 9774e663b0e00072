"""The everyday verbs of a dataset, against datasets."""

from bench import Bench, Program
from cases import case, script


@case
def verbs(bench: Bench) -> None:
    """filter, sort and shuffle on a million rows, each followed by reading every row, against datasets."""
    source = bench.corpora.one_line_documents(1_000_000)
    for verb in ("filter", "sort", "shuffle"):
        us, them = (
            Program(f"{name}, {verb}", script("verb", name, verb, source)) for name in ("databundle", "datasets")
        )
        bench.race(us, them)
        bench.at_least(f"Speed of {verb} against datasets", them.seconds / us.seconds, 1)
