"""The quality filter, with one rule set to a file."""
