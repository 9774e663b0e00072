"""The whole file in memory through gigatoken, as in Megatron-LM's preprocess_data_fast.py. It checks nothing."""

import gigatoken
import numpy as np
from common import arguments, write_pair

args = arguments()
tokenizer = gigatoken.Tokenizer(args.tokenizer)
encoded = tokenizer.encode_files(gigatoken.JsonlFileSource([args.input])).layout
write_pair([(encoded.content.data, np.diff(encoded.offsets.data))], tokenizer.vocab_size, args.eod)
