import argparse

import pytest

from databundle import DataBundle, DataSet, load_tokenizer
from databundle.scripts.tokenizer_options import add_tokenizer_arguments, token_pipes


def encode(flags):
    parser = argparse.ArgumentParser()
    add_tokenizer_arguments(parser)
    pipe = token_pipes(parser.parse_args(flags.split()), load_tokenizer("byte"), "body", "ids")
    return list(pipe.process(DataBundle(datasets={"train": DataSet({"body": ["abc"]})}))["train"]["ids"][0])


@pytest.mark.parametrize(
    ("flags", "ids"),
    [
        ("", [97, 98, 99, 256]),
        ("--no-append-eod", [97, 98, 99]),
        ("--append-eod --eod-token 0", [97, 98, 99, 0]),
        ("--eod-token !", [97, 98, 99, 33]),
        ("--max-length 3 --truncate tail", [98, 99, 256]),
        ("--max-length 5 --pad", [97, 98, 99, 256, 257]),
        ("--pad 5 --pad-side left --pad-token 1", [1, 97, 98, 99, 256]),
        ("--pad --pad-to-multiple-of 3", [97, 98, 99, 256, 257, 257]),
    ],
)
def test_flags(flags, ids):
    assert encode(flags) == ids


@pytest.mark.parametrize(
    "flags",
    [
        "--append-eod --no-append-eod",
        "--eod-token 0 --no-append-eod",
        "--truncate tail",
        "--max-length 0",
        "--pad",
        "--pad 8 --max-length 4",
        "--pad 8 --pad-to-multiple-of 4",
        "--max-length 10 --pad-to-multiple-of 4",
        "--pad-side left",
        "--pad-token 1",
    ],
)
def test_contradictions_name_their_flags(cli, corpus, flags):
    status, _, err = cli("preprocess", "--input", corpus(1)[0], "--tokenizer", "byte", *flags.split())
    assert status == 2
    assert all(flag in err for flag in flags.split() if flag.startswith("--") and flag != "--pad-to-multiple-of")
