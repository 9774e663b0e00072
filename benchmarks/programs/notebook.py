"""Times one step of a notebook in databundle, fastNLP or datasets. The first two run the very same calls."""

import importlib
import sys
import time

from common import read_documents, report


def heavy(text: str) -> int:
    state = 0
    for byte in text.encode() * 3:
        state = (state * 31 + byte) % 1_000_003
    return state


name, work, num_proc, source = sys.argv[1:]
library = importlib.import_module(name)
function = heavy if work == "heavy" else str.split
columns = {"text": list(read_documents(source))}

if name == "datasets":
    library.disable_progress_bars()
    dataset = library.Dataset.from_dict(columns)
    start = time.perf_counter()
    dataset = dataset.map(lambda text: {"result": function(text)}, input_columns="text")
else:
    dataset = library.DataSet(columns)
    start = time.perf_counter()
    dataset.apply_field(function, "text", "result", num_proc=int(num_proc), progress_bar=None)
    if work == "vocabulary":
        start = time.perf_counter()
        vocabulary = library.Vocabulary().from_dataset(dataset, field_name="result")
        vocabulary.index_dataset(dataset, field_name="result")
dataset[len(dataset) - 1]  # Whatever was put off must be done by now.
report(time.perf_counter() - start, dataset["result"])
