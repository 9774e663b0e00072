"""One document at a time in a pool of processes: the method of Megatron-LM and GPT-NeoX."""

import multiprocessing
import os

import ftfy
import numpy as np
from common import Ids, arguments, read_documents, write_pair
from tokenizers import Tokenizer

args = arguments("--ftfy")
tokenizer = Tokenizer.from_file(args.tokenizer)


def encode(text: str) -> tuple[Ids, list[int]]:
    ids = tokenizer.encode(ftfy.fix_text(text) if args.ftfy else text).ids
    return np.array(ids, np.int32), [len(ids)]


with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
    write_pair(pool.imap(encode, read_documents(args.input), 25), tokenizer.get_vocab_size(), args.eod)
