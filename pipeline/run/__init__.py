"""One run, from a bundle to committed output."""
