"""Times FixText or ftfy.fix_text on one core, on text in memory. FixText's own set-up counts."""

import os
import sys
import time

import ftfy
from common import read_documents, report

from databundle import DataBundle, DataSet
from databundle.pipes import FixText
from databundle.recipe import reading
from databundle.recipe.recipe import recipe_of

way, source = sys.argv[1:]
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
texts = list(read_documents(source))

if way == "FixText":
    bundle = DataBundle(datasets={"train": DataSet({"text": texts})})
    start = time.perf_counter()
    batches = list(reading.batches(recipe_of(FixText(num_proc=1).process(bundle)["train"])))
    report(time.perf_counter() - start, (text for batch in batches for text in batch["text"].to_pylist()))
else:
    start = time.perf_counter()
    fixed = list(map(ftfy.fix_text, texts))
    report(time.perf_counter() - start, fixed)
