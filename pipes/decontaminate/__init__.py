"""Drops the documents that share words with the items of a benchmark."""
