"""Words to indexes."""
