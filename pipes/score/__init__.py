"""A classifier's score as a field."""
