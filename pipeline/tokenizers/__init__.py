"""Tokenizers of every kind behind one class, with the ids of their own libraries."""

from databundle.tokenizers.loading import load_tokenizer
from databundle.tokenizers.tokenizer import Encoded, Tokenizer
from databundle.tokenizers.vocabulary import TokenVocabulary

__all__ = ["Encoded", "TokenVocabulary", "Tokenizer", "load_tokenizer"]
