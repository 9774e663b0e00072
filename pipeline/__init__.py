"""Turn text corpora into training data for language models."""

import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from databundle.analysis.comparison import compare
    from databundle.analysis.report import write_report
    from databundle.base.errors import DataBundleError
    from databundle.formats.megatron_reader import IndexedDataset
    from databundle.run.writing import write, write_megatron
    from databundle.tables.bundle import DataBundle
    from databundle.tables.collator import Collator
    from databundle.tables.columns import FieldArray
    from databundle.tables.dataset import DataSet
    from databundle.tables.instance import Instance
    from databundle.tokenizers import load_tokenizer
    from databundle.tools.blending import blend
    from databundle.tools.inspection import inspect_shards
    from databundle.tools.length_batches import LengthBatchSampler
    from databundle.tools.merging import merge
    from databundle.tools.sampler import ResumableSampler
    from databundle.tools.samples import TokenSamples
    from databundle.tools.verification import verify
    from databundle.tools.windows import TokenWindows
    from databundle.vocab.vocabulary import Vocabulary

__all__ = [
    "Collator",
    "DataBundle",
    "DataBundleError",
    "DataSet",
    "FieldArray",
    "IndexedDataset",
    "Instance",
    "LengthBatchSampler",
    "ResumableSampler",
    "TokenSamples",
    "TokenWindows",
    "Vocabulary",
    "blend",
    "compare",
    "inspect_shards",
    "load_tokenizer",
    "merge",
    "verify",
    "write",
    "write_megatron",
    "write_report",
]

# Each is imported when first used, so that the command is running, and hears Ctrl-C, before the slow imports begin.
_HOMES = {
    "Collator": "tables.collator",
    "DataBundle": "tables.bundle",
    "DataBundleError": "base.errors",
    "DataSet": "tables.dataset",
    "FieldArray": "tables.columns",
    "IndexedDataset": "formats.megatron_reader",
    "Instance": "tables.instance",
    "LengthBatchSampler": "tools.length_batches",
    "ResumableSampler": "tools.sampler",
    "TokenSamples": "tools.samples",
    "TokenWindows": "tools.windows",
    "Vocabulary": "vocab.vocabulary",
    "blend": "tools.blending",
    "compare": "analysis.comparison",
    "inspect_shards": "tools.inspection",
    "load_tokenizer": "tokenizers",
    "merge": "tools.merging",
    "verify": "tools.verification",
    "write": "run.writing",
    "write_megatron": "run.writing",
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
