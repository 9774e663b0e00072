"""Looking at corpora and finished runs: compression rates and the report."""
