"""Read corpora where they are: `load` for every format, and fastNLP's loader classes."""

from databundle.loaders.loader import ConllLoader, CSVLoader, JsonLoader, Loader
from databundle.loaders.loading import load

__all__ = ["CSVLoader", "ConllLoader", "JsonLoader", "Loader", "load"]
