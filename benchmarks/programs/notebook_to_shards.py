"""From a file to shards by the notebook API, with every document passing through a Python function."""

import sys

from databundle import write_megatron
from databundle.loaders import load
from databundle.pipes import AppendEOD, Tokenize

bundle = load(sys.argv[1]).apply_field(str, "text", "text")
write_megatron((Tokenize("20B") | AppendEOD()).process(bundle), "out")
