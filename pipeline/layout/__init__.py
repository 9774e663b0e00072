"""Where documents go: plans over lengths and hashes."""
