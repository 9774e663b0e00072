"""databundle's own reading and encoding, on workers forked as the command's are, and a loop that appends the ids."""

import sys

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import Batch
from databundle.loaders import load
from databundle.pipes import AppendEOD, Tokenize
from databundle.recipe.planner import Planner
from databundle.recipe.recipe import recipe_of
from databundle.recipe.routes import shared_pass
from databundle.recipe.steps import Stage
from databundle.scripts.main import tune_process


class OnlyIds(Stage):
    """So that the workers send nothing else."""

    is_light = True

    def __call__(self, batch: Batch) -> Batch:
        return Batch(pa.record_batch({"ids": batch["input_ids"].flatten().cast(pa.uint16(), safe=False)}))


tune_process()  # As the command does, so that only the writers differ.
recipe = recipe_of((Tokenize("20B") | AppendEOD()).process(load(sys.argv[1]))["train"])
work = shared_pass([Planner([recipe], lambda _: False).route(recipe).then(OnlyIds())])
with open("out.bin", "wb") as data:
    for done in work.run(dict.fromkeys(range(len(work.partitions)), 0), small_results=True):
        if done.batch is not None:
            data.write(np.from_dlpack(done.batch["ids"]))
