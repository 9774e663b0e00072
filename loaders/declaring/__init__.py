"""Folders that say themselves which of their files are data."""
