"""databundle's own reading and encoding, and a writer that only appends the ids to a file."""

import sys

import numpy as np

from databundle.loaders import load
from databundle.pipes import AppendEOD, Tokenize
from databundle.recipe import reading
from databundle.recipe.recipe import recipe_of
from databundle.scripts.main import tune_process

tune_process()  # As the command does, so that only the writers differ.
bundle = (Tokenize("20B") | AppendEOD()).process(load(sys.argv[1]))
with open("out.bin", "wb") as data:
    for batch in reading.batches(recipe_of(bundle["train"])):
        data.write(np.from_dlpack(batch["input_ids"].flatten()).astype("<u2", copy=False))
