"""The output formats, against Megatron's."""

from dataclasses import replace

from bench import Bench
from cases import case, ours

_MOST_TIME = {"nanogpt": 1.15, "llmc": 1.15, "olmo": 1.15, "nanotron": 1.15, "parquet": 1.5, "jsonl": None}


@case
def output_formats(bench: Bench) -> None:
    """mix10.jsonl in each format. A tenth more memory counts as the same."""
    source = bench.corpora.mix10()
    megatron = ours(bench, source, name="megatron")
    others = {name: ours(bench, source, "--output-format", name, name=name, output=None) for name in _MOST_TIME}
    replace(bench, weighs_timed_runs=True).race(megatron, *others.values())
    for name, program in others.items():
        what, ratio, most = f"Time of {name}", program.seconds / megatron.seconds, _MOST_TIME[name]
        bench.at_most(what, ratio, most) if most else bench.note(what, ratio)
        bench.at_most(f"Memory of {name}", program.memory.total / megatron.memory.total, 1.1)
