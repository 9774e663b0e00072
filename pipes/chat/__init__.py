"""Conversations become ids and labels."""
