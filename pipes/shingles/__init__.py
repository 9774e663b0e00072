"""Normalised words and runs of them, as hashes. Importing it compiles or loads the kernels, so import it on use."""

from databundle.base.errors import require

require("numba", "curate")

from databundle.pipes.shingles.hashing import VERSION, shingles, word_hashes, word_hashes_in_parts  # noqa: E402
from databundle.pipes.shingles.words import normal_words  # noqa: E402

__all__ = ["VERSION", "normal_words", "shingles", "word_hashes", "word_hashes_in_parts"]
