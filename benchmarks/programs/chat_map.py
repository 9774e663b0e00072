"""What a user of transformers writes for ids and masks. Arguments: input, tokenizer, template, processes."""

import sys
from pathlib import Path

from datasets import load_dataset
from transformers import PreTrainedTokenizerFast

source, name, template, processes = sys.argv[1:]
tokenizer = PreTrainedTokenizerFast.from_pretrained(name, chat_template=Path(template).read_text())


def encode(row):
    made = tokenizer.apply_chat_template(
        row["messages"], tokenize=True, return_dict=True, return_assistant_tokens_mask=True
    )
    return {key: made[key] for key in ("input_ids", "assistant_masks")}


rows = load_dataset("json", data_files=source, split="train", cache_dir="cache")
rows.map(encode, num_proc=int(processes), remove_columns="messages", cache_file_name="./mapped.arrow")
