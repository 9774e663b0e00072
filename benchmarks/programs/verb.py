"""Times one verb and then a reading of every row, in databundle or datasets."""

import importlib
import sys
import time

from common import read_documents, report

name, verb, source = sys.argv[1:]
library = importlib.import_module(name)
texts = list(read_documents(source))
columns = {"text": texts, "label": [len(text) % 5 for text in texts]}
if name == "datasets":
    library.disable_progress_bars()
dataset = library.Dataset.from_dict(columns) if name == "datasets" else library.DataSet(columns)
arguments = {"filter": lambda row: row["label"] != 0, "sort": "label", "shuffle": 1}

start = time.perf_counter()
read = [row["text"] for row in getattr(dataset, verb)(arguments[verb])]
seconds = time.perf_counter() - start
report(seconds, sorted(read) if verb == "shuffle" else read)  # Each library has its own random order.
