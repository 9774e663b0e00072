"""Train a tiny GPT on CPU from databundle shards. Needs torch.

python examples/train_tiny_gpt.py            # makes shards from examples/sample.jsonl first
python examples/train_tiny_gpt.py out/corpus
"""

import argparse
import tempfile
from itertools import islice
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

from databundle import ResumableSampler, TokenWindows, inspect_shards, write
from databundle.loaders import load
from databundle.pipes import AppendEOD, Shuffle, Tokenize

SEQ_LENGTH, WIDTH, BATCH_SIZE = 64, 64, 16


class TinyGPT(nn.Module):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, WIDTH)
        self.positions = nn.Embedding(SEQ_LENGTH, WIDTH)
        block = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(block, 2, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, vocab_size)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        future = nn.Transformer.generate_square_subsequent_mask(SEQ_LENGTH)
        logits: torch.Tensor = self.head(self.blocks(self.tokens(ids) + self.positions.weight, future, is_causal=True))
        return logits


def train(prefix: str, steps: int) -> None:
    torch.manual_seed(0)
    model = TinyGPT(inspect_shards(prefix)["vocab_size"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    dataset = TokenWindows(prefix, SEQ_LENGTH)
    loader = DataLoader(dataset, BATCH_SIZE, sampler=ResumableSampler(dataset, epochs=None))
    for step, windows in enumerate(islice(loader, steps + 1)):
        loss = nn.functional.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            print(f"step {step:4}  loss {loss.item():.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prefix", nargs="?", help="a run's --output-prefix")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not args.prefix:
            args.prefix = f"{scratch}/sample"
            recipe = Tokenize("byte") | AppendEOD() | Shuffle()
            write(recipe.process(load(Path(__file__).with_name("sample.jsonl"))), args.prefix)
        train(args.prefix, args.steps)
