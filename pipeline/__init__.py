"""Turn text corpora into training data for language models."""

import importlib
from typing import Any

_HOMES = {
    "DataBundle": "bundle",
    "DataSet": "dataset",
    "Instance": "instance",
    "Vocabulary": "vocabulary",
    "Collator": "collator",
    "load_tokenizer": "tokenizers",
    "write_megatron": "shards.writer",
    "IndexedDataset": "shards.indexed",
    "DataBundleError": "errors",
    "verify": "shards.verification",
    "inspect_shards": "shards.inspection",
    "merge": "shards.merging",
    "blend": "shards.blending",
    "TokenWindows": "shards.windows",
    "compare": "analysis.comparison",
    "write_report": "analysis.report",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
