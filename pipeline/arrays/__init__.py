"""Batches, flat ids, cells and the schema."""
