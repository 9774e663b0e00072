"""Times one call of an engine on text that is already in memory. The ids are written afterwards, for comparison."""

import time

import numpy as np
from common import arguments, flat, read_documents, report, write_pair

args = arguments("--gigatoken")

if args.gigatoken:
    import awkward
    import gigatoken
    import pyarrow as pa
    import pyarrow.json

    engine = gigatoken.Tokenizer(args.tokenizer)
    table = pyarrow.json.read_json(args.input, pyarrow.json.ReadOptions(block_size=1 << 24))
    column = awkward.from_arrow(table["text"].cast(pa.large_string()).combine_chunks())
    start = time.perf_counter()
    encoded = engine.encode_batch(column).layout
    report(time.perf_counter() - start)
    write_pair([(encoded.content.data, np.diff(encoded.offsets.data))], engine.vocab_size, args.eod)
else:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(args.tokenizer)
    if rewritten := not tokenizers.__version__.startswith("0."):
        tokenizer = tokenizer.compile()
    texts = list(read_documents(args.input))
    start = time.perf_counter()
    encodings = (tokenizer.encode_batch if rewritten else tokenizer.encode_batch_fast)(texts)
    report(time.perf_counter() - start)
    # databundle drops a document that has only the template's tokens.
    template_length = len(tokenizer.encode("").ids)
    documents = [np.array(encoding.ids, np.int32) for encoding in encodings if len(encoding) > template_length]
    write_pair([flat(documents)], tokenizer.get_vocab_size(), args.eod)
