"""What a writer returns, and the few lines in which it describes itself."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from databundle.arrays.drops import CONTAMINATED
from databundle.arrays.ids import PADDED, TRUNCATED
from databundle.arrays.labels import LEARNED
from databundle.base.addresses import redact
from databundle.base.terminal import counted, printable
from databundle.formats.catalog import writer_of
from databundle.store.benchmarks import benchmark_line, benchmarks_of
from databundle.store.conversations import leading_keys, learned_share
from databundle.store.dropped import DROPPED_LIST, Loss, documents_in, no_loss
from databundle.store.left_out import first_left_out
from databundle.store.manifest import Manifest, Places, losses_of

BAD_RECORDS = "bad_records.jsonl"
_LEFT_OUT_SHOWN = 5


def inspect_command(prefix: str) -> str:
    """A flag goes after it, as one that takes a value would swallow the prefix."""
    return f"databundle inspect {shlex.quote(redact(prefix))}"


def loss_lines(losses: Mapping[str, Loss]) -> list[str]:
    """For each reason, the documents and their size."""
    lines = []
    for reason, loss in losses.items():
        sizes = [counted(n, unit) for n, unit in ((loss["text_bytes"], "byte"), (loss["tokens"], "token")) if n]
        if unlisted := loss.get("unlisted"):
            sizes = [*(f"at least {size}" for size in sizes), f"{unlisted:,} not listed"]
        lines.append(", ".join([f"{documents_in(loss):,} ({reason})", *sizes]))
    return lines


@dataclass(frozen=True, repr=False)
class Written:
    """Finished output. Printing it gives the summary."""

    prefix: str
    manifest: Manifest
    seconds: float | None  # None if the output was already there.

    @property
    def paths(self) -> list[str]:
        """Each pair's path without its extension, as IndexedDataset and the trainers take it."""
        return [Places(self.prefix).pair(pair["name"]) for pair in self.manifest["pairs"]]

    def __repr__(self) -> str:
        keys = leading_keys(self.manifest["run"])
        rows = [row for key in keys for row in [("Key", key)] * (len(keys) > 1) + self._rows(key)]
        if limits := {(each["load"] or {}).get("limit", 0) for each in self.manifest["run"]["readings"]} - {0, None}:
            rows.append(("Limited", f"to the first {counted(max(limits), 'document')} of each split of the input"))
        if BAD_RECORDS in self.manifest["sidecars"]:
            rows.append(("Bad records", f"listed in {Places(self.prefix).sidecar(BAD_RECORDS)}"))
        if DROPPED_LIST in self.manifest["sidecars"]:
            rows.append(("All dropped", f"listed in {Places(self.prefix).sidecar(DROPPED_LIST)}"))
            rows.append(("", f"To read some: `{inspect_command(self.prefix)} --dropped`"))
        if lines := list(map(benchmark_line, benchmarks_of(self.manifest))):
            hit = counted(losses_of(self.manifest).get(CONTAMINATED, no_loss()).get("items_hit", 0), "item")
            lines.append(f"{hit} found. The lists: `{inspect_command(self.prefix)} --benchmarks`")
            rows += [("" if number else "Benchmarks", line) for number, line in enumerate(lines)]
        if left_out := self.manifest.get("left_out"):
            lines = first_left_out(left_out, _LEFT_OUT_SHOWN)
            rows += [("" if number else "Left out", line) for number, line in enumerate(lines)]
        if self.seconds is not None:
            rows.append(("Time", f"{self.seconds:.1f} s"))
        rows += [
            row
            for key in keys
            for row in writer_of(self.manifest).instructions(Places(self.prefix), self.manifest, key)
        ]
        return printable(redact("\n".join(f"{label:<15}{value}" for label, value in rows)))

    def _rows(self, key: str) -> list[tuple[str, str]]:
        pairs = [pair for pair in self.manifest["pairs"] if pair["key"] == key]
        counts, described = self.manifest["counts"][key], self.manifest["run"]["keys"][key]
        tokens, padding = sum(pair["tokens"] for pair in pairs), sum(pair["padding"] for pair in pairs)
        other = counts["other"]
        in_rows, unit = "columns" in self.manifest["run"], "bytes" if "holds" in described else "tokens"
        vocabulary = ", ".join(filter(None, [described["tokenizer"], "int32" if in_rows else described["dtype"]]))
        size = ("Text", counted(tokens, "byte")) if "holds" in described else ("Tokens", f"{tokens:,} ({vocabulary})")
        rows = [("Documents", f"{counts['written']:,}"), size]
        if learned := learned_share(self.manifest, key):
            rows.append(("Learned", f"{counted(learned[0], 'token')} ({learned[1]:.1%})"))
        if "holds" not in described and (text_bytes := sum(pair["text_bytes"] for pair in pairs)):
            encoded = tokens - padding - other.get(PADDED, 0) + other.get(TRUNCATED, 0)
            rows.append(("Bytes a token", f"{text_bytes / encoded:.2f}"))
        if (length := pairs[0]["promises"]["packed_length"]) and in_rows:
            count = sum(pair["documents"] for pair in pairs)
            rows.append(("Packed", f"{count:,} rows of up to {length:,}, {tokens / count / length:.2%} full"))
        elif length:
            kept = f"{tokens - padding:,} tokens kept, {padding:,} padded ({padding / tokens:.2%})"
            rows.append(("Packed", f"{tokens // length:,} rows of {length:,}: {kept}"))
        for split in dict.fromkeys(pair["split"] for pair in pairs) if len(pairs) > 1 else ():
            shards = [pair["tokens"] for pair in pairs if pair["split"] == split]
            rows.append((f"  {split} ", f"{sum(shards):,} {unit} in {len(shards):,} shard{'s' * (len(shards) > 1)}"))
        losses, own = losses_of(self.manifest), counts["dropped"]
        # The keys of a merge may come from different runs, whose sizes are known only together.
        whole = {reason: loss for reason, loss in losses.items() if documents_in(loss) == own.get(reason)}
        dropped = loss_lines(whole) + [f"{count:,} ({reason})" for reason, count in own.items() if reason not in whole]
        dropped += [f"{other[TRUNCATED]:,} {TRUNCATED}"] if TRUNCATED in other else []
        rows += [("" if number else "Dropped", line) for number, line in enumerate(dropped or ["nothing"])]
        others = [f"{what}: {count:,}" for what, count in other.items() if what not in (TRUNCATED, LEARNED)]
        return rows + [("" if number else "Counted", line) for number, line in enumerate(others)]
