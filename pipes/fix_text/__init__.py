"""FixText, and the screen that spares ftfy most of the text."""
