"""datatrove's four MinHash steps and its Megatron writer, on 2 workers. It needs spacy, regex and xxhash<4."""

from itertools import cycle
from pathlib import Path
from typing import Any

from common import arguments
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import MegatronDocumentTokenizer
from tokenizers import Tokenizer

WORKERS = 2


def deduplicate(source: Path, folder: Path, last_step: Any) -> None:
    """Give `last_step` the documents that stay. A file is one task there, so the lines are dealt to two files first."""
    (folder / "input").mkdir()
    parts = [(folder / "input" / f"{number}.jsonl").open("wb") for number in range(WORKERS)]
    with source.open("rb") as lines:
        for line, part in zip(lines, cycle(parts)):
            part.write(line)
    for part in parts:
        part.close()
    config, reader = minhash.MinhashConfig(), JsonlReader(str(folder / "input"))
    signatures, buckets, clusters = (str(folder / name) for name in ("signatures", "buckets", "clusters"))
    jobs = [
        ([reader, minhash.MinhashDedupSignature(signatures, config)], WORKERS),
        ([minhash.MinhashDedupBuckets(signatures, buckets, config=config)], config.num_buckets),
        ([minhash.MinhashDedupCluster(buckets, clusters, config)], 1),
        ([reader, minhash.MinhashDedupFilter(clusters), last_step], WORKERS),
    ]
    for number, (steps, tasks) in enumerate(jobs):
        logs = str(folder / "logs" / str(number))
        LocalPipelineExecutor(steps, tasks, min(tasks, WORKERS), logs, start_method="fork").run()


if __name__ == "__main__":
    args = arguments()
    eod_token = None if args.eod is None else Tokenizer.from_file(args.tokenizer).id_to_token(args.eod)
    writer = MegatronDocumentTokenizer(".", tokenizer_name_or_path=args.tokenizer, eos_token=eod_token)
    deduplicate(Path(args.input), Path.cwd(), writer)
