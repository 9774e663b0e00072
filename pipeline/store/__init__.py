"""What a run keeps beside its output, and how output is put in place."""
