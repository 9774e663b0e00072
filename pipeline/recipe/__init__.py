"""Sources, steps, and carrying them out."""
