"""datatrove's Megatron writer. A file is one task there, and tokenizers shares each batch among the cores."""

from pathlib import Path

from common import arguments
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import MegatronDocumentTokenizer
from tokenizers import Tokenizer

args = arguments()
source = Path(args.input)
eod_token = Tokenizer.from_file(args.tokenizer).id_to_token(args.eod)
steps = [
    JsonlReader(str(source.parent), glob_pattern=source.name, recursive=False),
    MegatronDocumentTokenizer(".", tokenizer_name_or_path=args.tokenizer, eos_token=eod_token),
]
LocalPipelineExecutor(steps, logging_dir="logs").run()
