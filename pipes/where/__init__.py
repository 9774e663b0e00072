"""Keeps rows by their fields."""
