"""The four rule sets on texts in memory, on one core: timed, or with --verdicts compared."""

import argparse
import json
import time
from pathlib import Path

SPECS = ["gopher-repetition", "gopher-quality", "c4:filter_no_terminal_punct=false", "fineweb"]


def databundle(chosen):
    import pyarrow as pa

    from databundle.arrays.batch import Batch
    from databundle.pipes import QualityFilter

    pipe = QualityFilter(*(SPECS[index] for index in chosen))

    def judge(texts):
        verdicts = pipe.judge(Batch(pa.record_batch({"text": pa.array(texts, pa.large_string())})))
        reasons = [None, *verdicts.reasons]
        return [reasons[code] for code in verdicts.codes]

    return judge


def datatrove(chosen):
    from datatrove.data import Document
    from datatrove.pipeline import filters

    every = [
        filters.GopherRepetitionFilter(),
        filters.GopherQualityFilter(),
        filters.C4QualityFilter(filter_no_terminal_punct=False),
        filters.FineWebQualityFilter(),
    ]

    def reason(document):
        verdicts = (every[index].filter(document) for index in chosen)
        return next((verdict[1] for verdict in verdicts if verdict is not True), None)

    return lambda texts: [reason(Document(text=text, id="0")) for text in texts]


parser = argparse.ArgumentParser()
parser.add_argument("library", choices=["databundle", "datatrove"])
parser.add_argument("input", type=Path)
parser.add_argument("--verdicts", type=Path, help="a file for the verdicts of each rule set, and of all four")
args = parser.parse_args()
make = {"databundle": databundle, "datatrove": datatrove}[args.library]
texts = [json.loads(line)["text"] for line in args.input.read_bytes().splitlines()]
if args.verdicts:
    choices = {spec: [index] for index, spec in enumerate(SPECS)} | {"all four": range(4)}
    args.verdicts.write_text(json.dumps({name: make(chosen)(texts) for name, chosen in choices.items()}))
else:
    judge = make(range(4))
    judge(texts[:20])  # The splitter is loaded on first use.
    start = time.perf_counter()
    judge(texts[20:])
    print(json.dumps({"seconds": time.perf_counter() - start}))
