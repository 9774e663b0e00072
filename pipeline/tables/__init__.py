"""The notebook's objects: bundles, datasets and batches for training."""
