"""Megatron .bin/.idx pairs: writing, reading and checking them."""
