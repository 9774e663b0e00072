"""Turn text corpora into training data for language models."""

from databundle.analysis.comparison import compare
from databundle.analysis.report import write_report
from databundle.bundle import DataBundle
from databundle.collator import Collator
from databundle.dataset import DataSet
from databundle.errors import DataBundleError
from databundle.instance import Instance
from databundle.shards.blending import blend
from databundle.shards.indexed import IndexedDataset
from databundle.shards.inspection import inspect_shards
from databundle.shards.merging import merge
from databundle.shards.verification import verify
from databundle.shards.windows import TokenWindows
from databundle.shards.writer import write_megatron
from databundle.tokenizers import load_tokenizer
from databundle.vocabulary import Vocabulary

__all__ = [
    "Collator",
    "DataBundle",
    "DataBundleError",
    "DataSet",
    "IndexedDataset",
    "Instance",
    "TokenWindows",
    "Vocabulary",
    "blend",
    "compare",
    "inspect_shards",
    "load_tokenizer",
    "merge",
    "verify",
    "write_megatron",
    "write_report",
]
