"""The loop that a user of tokenizers 1.0 would write: read a batch, encode it on all cores, append it."""

from itertools import islice

import numpy as np
from common import arguments, flat, read_documents, write_pair
from tokenizers import Tokenizer

args = arguments("--ftfy")
tokenizer = Tokenizer.from_file(args.tokenizer).compile()
texts = read_documents(args.input)
if args.ftfy:
    import ftfy

    texts = map(ftfy.fix_text, texts)
batches = map(tokenizer.encode_batch, iter(lambda: list(islice(texts, 2000)), []))
arrays = (flat([np.from_dlpack(encoding.ids_dlpack) for encoding in batch]) for batch in batches)
write_pair(arrays, tokenizer.get_vocab_size(), args.eod)
