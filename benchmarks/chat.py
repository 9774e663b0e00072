"""Conversations, against `datasets.map` with transformers' `apply_chat_template`."""

import json
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from bench import Bench, Program
from cases import FAMILIES, case, preprocess, script, start_up
from environments import PROGRAMS

from databundle.base.settings import core_count


def conversations(mix: Path, path: Path, count: int) -> None:
    """A system message and one to three rounds, cut from the mix: about 1.5 kB each."""
    with mix.open("rb") as lines:
        text = "\n".join(json.loads(line)["text"] for line in lines)
    chance = random.Random(0)

    def message(role: str, longest: int) -> dict[str, str]:
        start = chance.randrange(len(text) - longest)
        return {"role": role, "content": text[start : start + chance.randint(2, longest)].strip()}

    with path.open("w") as file:
        for _ in range(count):
            turns = [("system", 150), *[("user", 400), ("assistant", 1000)] * chance.randint(1, 3)]
            print(json.dumps({"messages": [message(*turn) for turn in turns]}, ensure_ascii=False), file=file)


def _flatten(folder: Path) -> None:
    """Leaves the rows' lengths, ids and masks in files that the race compares."""
    if maps := sorted(folder.glob("mapped_*.arrow")) or sorted(folder.glob("mapped.arrow")):
        rows = pa.concat_tables(pa.ipc.open_stream(path).read_all() for path in maps)
    else:
        rows = pq.read_table(next(folder.glob("*.parquet")))
    ids, learned = (rows[name].combine_chunks() for name in ("input_ids", "assistant_masks" if maps else "labels"))
    mask = learned.flatten().to_numpy() != (0 if maps else -100)
    for name, values in (("lengths", ids.value_lengths()), ("ids", ids.flatten()), ("mask", mask)):
        np.asarray(values, np.int32).tofile(folder / f"{name}.bin")


@case
def chat(bench: Bench) -> None:
    """100,000 conversations with SmolLM2, against datasets.map with apply_chat_template and its masks."""
    source = bench.corpora.made("chats.jsonl", 100_000, lambda *file: conversations(bench.corpora.mix(), *file))
    tokenizer, template = FAMILIES["smollm2"], PROGRAMS / "tagged.jinja"
    start_up(bench, tokenizer=tokenizer)
    command = preprocess(source, "--chat", "--output-format", "parquet", tokenizer=tokenizer)
    by_tags = Program("databundle, by tags", [*command, "--chat-template", template], check=_flatten)
    by_prefixes = Program("databundle, by prefixes", command, check=_flatten)
    them = Program("datasets.map", script("chat_map", source, tokenizer, template, core_count()), check=_flatten)
    bench.race(by_tags, by_prefixes, them)
    bench.at_least("Speed against datasets.map, by tags", them.seconds / by_tags.seconds, 5)
    bench.at_least("Speed against datasets.map, by prefixes", them.seconds / by_prefixes.seconds, 5)
