"""The output formats, each with its reader and its trainer's settings."""
