"""Where work runs: threads and processes on this machine, or a Ray cluster."""
