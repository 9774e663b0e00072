"""Errors, settings, paths, storage and the terminal."""
