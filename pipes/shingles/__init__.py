"""Normalised words and runs of them, as hashes. Importing it compiles or loads the kernels, so import it on use."""

from databundle.pipes.shingles.hashing import VERSION, shingles, word_hashes, word_hashes_in_parts
from databundle.pipes.shingles.words import normal_words

__all__ = ["VERSION", "normal_words", "shingles", "word_hashes", "word_hashes_in_parts"]
