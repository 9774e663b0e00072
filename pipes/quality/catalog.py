"""The rule sets by name, and the specs that choose them."""

# The module and the class of each.
RULE_SETS = {
    "gopher-repetition": ("gopher_repetition", "GopherRepetition"),
    "gopher-quality": ("gopher_quality", "GopherQuality"),
    "c4": ("c4", "C4"),
    "fineweb": ("fineweb", "FineWeb"),
}
