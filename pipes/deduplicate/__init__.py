"""Drops the later copies of documents, or of their lines."""
