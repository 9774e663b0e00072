"""Any steps in any order give what doing them one after another on plain lists gives.

DATABUNDLE_TEST_CHAINS=2000 draws more chains.
"""

import json
import os
import struct
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate, groupby, permutations

import ftfy
import pytest
import xxhash
from hypothesis import given, note, settings
from hypothesis import strategies as st

from databundle import DataBundle, DataBundleError, DataSet, IndexedDataset, pipes, verify, write_megatron
from databundle.loaders import load

EXAMPLES = int(os.environ.get("DATABUNDLE_TEST_CHAINS", settings().max_examples))
EOD, PAD = 256, 257
PADDING = {"labels": -100, "attention_mask": 0}
BY_DROP = "by a user's function"
BAD = None  # Stands for a line that is not JSON.
AWKWARD = ["", "", BAD, "same", "same", "SAME", "cafÃ© au lait", "café au lait", "a", " ", "中国", "a long banana " * 3]
ORDINARY = [f"{n} {'and a word ' * (n % 4)}" for n in range(16)]


def mix(state):
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31


def shuffled(rows, seed):
    keys = [mix(((n + 1) * 0x9E3779B97F4A7C15 + mix(seed)) % 2**64) for n in range(len(rows))]
    return [rows[n] for n in sorted(range(len(rows)), key=keys.__getitem__)]


def side_of(value, shares, seed):
    data = value.encode() if isinstance(value, str) else struct.pack(f"<{len(value)}i", *value)
    fraction = (xxhash.xxh3_64_intdigest(data, seed) >> 11) / 2**53
    return ("train", "valid", "test")[bisect_right([edge / sum(shares) for edge in accumulate(shares)], fraction)]


def packed_places(lengths, size, method):
    """For each packed row, the document and the position of each of its tokens."""
    places = [(document, at) for document, length in enumerate(lengths) for at in range(length)]
    if method == "concat" or not places:
        return [places[start : start + size] for start in range(0, len(places), size)]
    # Best-fit has many right answers, so a lone Pack of numbered tokens says which one is given.
    first = 1000
    numbers = [
        list(range(end - n, end)) for n, end in zip(lengths, (first + e for e in accumulate(lengths)), strict=True)
    ]
    bundle = pipes.Tokenize("byte").process(DataBundle(datasets={"train": DataSet({"text": ["x"]})}))
    bundle.set_dataset(DataSet({"input_ids": numbers}), "train")
    packed = pipes.Pack(size, method).process(bundle)["train"]
    rows = [[places[n - first] for n in row["input_ids"] if n != PAD] for row in packed]
    assert sorted(place for row in rows for place in row) == places
    return rows


def piece_lengths(places):
    return [len(list(run)) for _, run in groupby(enumerate(places), lambda at: (at[1][0], at[1][1] - at[0]))]


def a_to_b(ids):
    return [98 if n == 97 else n for n in ids]


def ones(ids):
    return [1] * len(ids)


def is_unwanted(value):
    return (len(value) if isinstance(value, str) else sum(value)) % 4 == 1


@dataclass
class Row:
    cells: dict
    documents: int = 1  # How many source documents end in it.
    empty: bool = False
    cut: bool = False


class Model:
    """Each step changes the lists and returns the same step for a bundle, or returns None where it does not apply."""

    def __init__(self, texts):
        self.splits = {"train": [Row({"text": text}) for text in texts if text is not BAD]}
        self.read, self.dropped, self.other = len(texts), Counter({"bad JSON": texts.count(BAD)}), Counter()
        self.text, self.ids, self.followers, self.extras = "text", None, [], []
        self.limit = self.shard_size = None
        self.has_eod = self.padded = self.packed = self.rewritten = False
        self.repeatable = True

    def rows(self, split=None):
        return [row for name, rows in self.splits.items() if split in (None, name) for row in rows]

    def store(self, function, field, new_field, split=None):
        for row in self.rows(split):
            row.cells[new_field] = function(row.cells[field])

    def remove(self, unwanted, reason, names):
        for name in names:
            verdicts = [(row, unwanted(row)) for row in self.splits[name]]
            self.dropped[reason] += sum(row.documents for row, goes in verdicts if goes)
            self.splits[name] = [row for row, goes in verdicts if not goes]

    @property
    def resizable(self):
        return self.ids and not (self.padded or self.packed or self.rewritten)

    def cut(self):
        size, keep = self.limit
        room = size - self.has_eod
        front = {"head": room, "tail": 0, "both": (room + 1) // 2}[keep]
        for row in self.rows():
            if (excess := len(row.cells[self.ids]) - size) > 0:
                for field in (self.ids, *self.followers):
                    row.cells[field] = row.cells[field][:front] + row.cells[field][front + excess :]
                self.other.update({"tokens removed by truncation": excess, "documents truncated": int(not row.cut)})
                row.cut = True

    # Pipes

    def fix_text(self):
        if not self.text:
            return None
        self.store(ftfy.fix_text, self.text, self.text)
        return pipes.FixText(field_name=self.text).process

    def tokenize(self):
        self.ids = "input_ids"
        self.store(lambda text: list(text.encode()), self.text, self.ids)
        for row in self.rows():
            row.empty = not row.cells[self.ids]
        return pipes.Tokenize("byte", field_name=self.text).process

    def append_eod(self):
        if not self.resizable:
            return None
        if not self.has_eod:
            self.has_eod = True
            for field in (self.ids, *self.followers):
                end = 1 if field == "attention_mask" else EOD
                self.store(lambda values, end=end: [*values, end], field, field)
            if self.limit:
                self.cut()
        return pipes.AppendEOD(field_name=self.ids).process

    def truncate(self, size, keep):
        if not self.resizable or (self.limit and size > self.limit[0]):
            return None
        self.limit = size, keep
        self.cut()
        return pipes.Truncate(size, keep, field_name=self.ids).process

    def pad(self, multiple, side):
        if not self.resizable or not (multiple or self.limit):
            return None
        self.padded = True
        for row in self.rows():
            length = len(row.cells[self.ids])
            missing = -length % multiple if multiple else self.limit[0] - length
            for field in (self.ids, *self.followers):
                fill, values = [PADDING.get(field, PAD)] * missing, row.cells[field]
                row.cells[field] = values + fill if side == "right" else fill + values
        return pipes.Pad(multiple_of=multiple, side=side, field_name=self.ids).process

    def split(self, shares, seed):
        sides = [name for name, share in zip(("train", "valid", "test"), shares, strict=False) if share]
        if self.splits.keys() & sides[1:]:
            return None
        field, whole = self.text or self.ids, self.splits["train"]
        for name in sides:
            self.splits[name] = [row for row in whole if side_of(row.cells[field], shares, seed) == name]
        return pipes.Split(shares, seed, field).process

    def shuffle(self, seed):
        self.splits = {name: shuffled(rows, seed) for name, rows in self.splits.items()}
        return pipes.Shuffle(seed).process

    def pack(self, size, method):
        if not self.ids or self.padded or self.packed:
            return None
        self.remove(lambda row: row.empty, "empty document", self.splits)
        for name, documents in self.splits.items():
            lengths = [len(row.cells[self.ids]) for row in documents]
            self.splits[name] = []
            for places in packed_places(lengths, size, method):
                cells = {"document_lengths": piece_lengths(places)}
                for field in (self.ids, *self.followers):
                    fill = [PADDING.get(field, PAD)] * (size - len(places))
                    cells[field] = [documents[n].cells[field][at] for n, at in places] + fill
                self.splits[name].append(Row(cells, sum(at == lengths[n] - 1 for n, at in places)))
        self.packed, self.text, self.extras = True, None, []
        return pipes.Pack(size, method, field_name=self.ids).process

    def shard(self, size):
        self.shard_size = size
        return pipes.Shard(size).process

    def deduplicate(self):
        if not self.text:
            return None
        seen = set()

        def is_copy(row):
            known = (text := row.cells[self.text]) in seen
            seen.add(text)
            return known and text != ""

        self.remove(is_copy, "exact duplicate", sorted(self.splits, key=lambda name: "train" in name))
        return pipes.Deduplicate(field_name=self.text).process

    # Fields

    def copy(self, new_field):
        field = self.text if new_field == "spare_text" else self.ids
        if not field or new_field in self.followers + self.extras:
            return None
        self.store(lambda value: value, field, new_field)
        (self.followers if new_field == "labels" else self.extras).append(new_field)
        return lambda bundle: bundle.copy_field(field, new_field)

    def rename(self, role):
        if not (field := getattr(self, role)):
            return None
        for row in self.rows():
            row.cells[field + "_"] = row.cells.pop(field)
        setattr(self, role, field + "_")
        return lambda bundle: bundle.rename_field(field, field + "_")

    def delete(self, field):
        if field == "text" and self.text and self.ids:
            field, self.text = self.text, None
        elif field in self.followers + self.extras:
            (self.followers if field in self.followers else self.extras).remove(field)
        else:
            return None
        for row in self.rows():
            del row.cells[field]
        return lambda bundle: bundle.delete_field(field)

    # The user's functions

    def lazily(self, function, field, new_field, split):
        if not field or split not in (None, *self.splits):
            return None
        self.store(function, field, new_field, split)
        self.repeatable = False
        return lambda bundle: (bundle[split] if split else bundle).apply_field(function, field, new_field, lazy=True)

    def change_text(self, split):
        return self.lazily(str.upper, self.text, self.text, split)

    def change_ids(self, split):
        if step := self.lazily(a_to_b, self.ids, self.ids, split):
            # What was promised of the ids may not outlast a user's function, so nothing drawn later relies on it.
            self.rewritten |= bool(self.limit or self.has_eod or "labels" in self.followers)
        return step

    def mask(self):
        if not self.ids or "attention_mask" in self.followers:
            return None
        self.followers.append("attention_mask")
        return self.lazily(ones, self.ids, "attention_mask", None)

    def drop(self):
        field, self.repeatable = self.text or self.ids, False
        self.remove(lambda row: is_unwanted(row.cells[field]), BY_DROP, self.splits)
        return lambda bundle: bundle.drop(lambda row: is_unwanted(row[field]))

    # Output

    def shards(self, split, field):
        shards = []
        for values in (row.cells[field] for row in self.splits[split] if not row.empty):
            if not shards or (self.shard_size and sum(map(len, shards[-1])) + len(values) > self.shard_size):
                shards.append([])
            shards[-1].append(values)
        return shards


def step(name, *arguments):
    return st.tuples(st.just(name), *map(st.sampled_from, arguments))


BUILT_IN = [
    step("fix_text"),
    step("append_eod"),
    step("truncate", [2, 5, 8, 13], ["head", "tail", "both"]),
    step("pad", [None, 4], ["right", "left"]),
    step("split", [(2, 1, 1), (2, 1), (2, 0, 1)], range(4)),
    step("shuffle", range(3)),
    step("pack", [7, 16], ["concat", "best-fit"]),
    step("shard", [60, 150]),
    step("deduplicate"),
    step("copy", ["labels", "labels", "spare_ids", "spare_text"]),
    step("rename", ["text", "ids"]),
    step("delete", ["text", "labels", "spare_ids"]),
]
FUNCTIONS = [
    step("change_text", [None, "train", "valid"]),
    step("change_ids", [None, "train", "valid"]),
    step("mask"),
    step("drop"),
]
LOOKS = {
    "nothing": lambda bundle: None,
    "index": lambda bundle: [bundle[name][0] for name in bundle if len(bundle[name])],
    "len": lambda bundle: len(bundle["train"]),
    "repr": lambda bundle: (repr(bundle), repr(bundle["train"])),
    "first": lambda bundle: next(iter(bundle["train"]), None),
    "iterate": lambda bundle: [list(bundle[name]) for name in bundle],
}


@st.composite
def chains(draw):
    """Steps, each with a way to look at the rows after it."""
    steps = st.one_of(BUILT_IN + FUNCTIONS * draw(st.booleans()))
    looks = st.sampled_from(list(LOOKS) if draw(st.booleans()) else ["nothing"])
    chain = [*draw(st.lists(steps, max_size=3)), ("tokenize",), *draw(st.lists(steps, min_size=3, max_size=8))]
    return [(each, draw(looks)) for each in chain]


def rows_in(bundle):
    return {name: [dict(row.items()) for row in bundle[name]] for name in bundle}


def check_output(written, model, keys):
    for split in model.splits:
        for key, field in keys.items():
            records = zip(written.paths, written.manifest["pairs"], strict=True)
            pairs = [IndexedDataset(path) for path, pair in records if (pair["split"], pair["key"]) == (split, key)]
            assert [[pair[n].tolist() for n in range(len(pair))] for pair in pairs] == model.shards(split, field)
    counts = written.manifest["counts"]["ids"]
    assert counts["records_read"] == model.read == counts["written"] + sum(counts["dropped"].values())
    assert counts["dropped"] == model.dropped + Counter({"empty document": sum(row.empty for row in model.rows())})
    for what in ("documents truncated", "tokens removed by truncation"):
        assert counts["other"].get(what, 0) == model.other[what], what


def check_chain(cli, folder, texts, chain, num_proc=1, read_first=False, report=print):
    path = folder / "in.jsonl"
    path.write_text("".join(("{oops" if text is BAD else json.dumps({"text": text})) + "\n" for text in texts))
    model, bundle, done = Model(texts), load(path, on_error="skip"), []
    for (name, *arguments), look in chain:
        if action := getattr(model, name)(*arguments):
            report(f"{name}{tuple(arguments)}, then look: {look}")
            action(bundle)
            LOOKS[look](bundle)
            done.append(action)
    expected = {name: [row.cells for row in rows] for name, rows in model.splits.items()}
    keys = {"ids": model.ids} | ({"labels": "labels"} if "labels" in model.followers else {})

    def write(bundle, prefix, num_proc):
        return write_megatron(bundle, folder / prefix, fields=keys, num_proc=num_proc, show_progress_bar=False)

    if read_first:
        assert rows_in(bundle) == expected
    if not all(model.shards(split, model.ids) for split in model.splits):
        with pytest.raises(DataBundleError):  # A trainer cannot open an empty pair.
            write(bundle, "out", num_proc)
        assert rows_in(bundle) == expected
        return
    written = write(bundle, "out", num_proc)
    assert rows_in(bundle) == expected
    check_output(written, model, keys)
    if not model.repeatable:
        verify(folder / "out")
        return
    assert written.manifest["run"]["repeatable"]
    outcome = cli("verify", folder / "out", "--source")
    if outcome.status == 2 and not all(isinstance(getattr(each, "__self__", None), pipes.Pipe) for each in done):
        verify(folder / "out", source=bundle)  # The command need only rebuild pipes, not a bundle's field methods.
    else:
        assert outcome.status == 0, outcome.err
    if read_first or any(look != "nothing" for _, look in chain):
        unseen = load(path, on_error="skip")
        for action in done:
            action(unseen)
        manifest = write(unseen, "unseen/out", 1).manifest
        for part in ("run", "counts", "pairs"):
            assert written.manifest[part] == manifest[part]


@settings(max_examples=EXAMPLES)
@given(
    texts=st.lists(st.sampled_from(AWKWARD), min_size=4, max_size=12).flatmap(lambda t: st.permutations(t + ORDINARY)),
    chain=chains(),
    batch_bytes=st.sampled_from([None, 200, 32]),
    num_proc=st.sampled_from([1, 2, 3]),
    read_first=st.booleans(),
)
def test_any_chain_equals_the_model(cli, tmp_path_factory, texts, chain, batch_bytes, num_proc, read_first):
    with pytest.MonkeyPatch.context() as patch:
        if batch_bytes:
            patch.setenv("DATABUNDLE_BATCH_BYTES", str(batch_bytes))
        check_chain(cli, tmp_path_factory.mktemp("chain"), texts, chain, num_proc, read_first, note)


FOUR = [("truncate", 8, "head"), ("append_eod",), ("split", (2, 1, 1), 0), ("shuffle", 1)]


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize("order", list(permutations(FOUR)), ids=lambda order: "-".join(name for name, *_ in order))
def test_every_order_of_four_pipes(cli, tmp_path, order):
    check_chain(cli, tmp_path, AWKWARD + ORDINARY, [(each, "nothing") for each in [("tokenize",), *order]])
