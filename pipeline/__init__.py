"""Turn text corpora into training data for language models."""

import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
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

# Each is imported when first used, so that the command is running, and hears Ctrl-C, before the slow imports begin.
_HOMES = {
    "Collator": "collator",
    "DataBundle": "bundle",
    "DataBundleError": "errors",
    "DataSet": "dataset",
    "IndexedDataset": "shards.indexed",
    "Instance": "instance",
    "TokenWindows": "shards.windows",
    "Vocabulary": "vocabulary",
    "blend": "shards.blending",
    "compare": "analysis.comparison",
    "inspect_shards": "shards.inspection",
    "load_tokenizer": "tokenizers",
    "merge": "shards.merging",
    "verify": "shards.verification",
    "write_megatron": "shards.writer",
    "write_report": "analysis.report",
}

if not TYPE_CHECKING:  # A type checker would take any misspelled name for an attribute.

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        if name.isidentifier() and importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
