"""What a writer returns, and the few lines in which it describes itself."""

from dataclasses import dataclass

from databundle.arrays.ids import PADDED, TRUNCATED
from databundle.base.addresses import redact
from databundle.base.terminal import printable
from databundle.formats.catalog import writer_of
from databundle.store.left_out import first_left_out
from databundle.store.manifest import Manifest, Places

BAD_RECORDS = "bad_records.jsonl"
_LEFT_OUT_SHOWN = 5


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
        keys = list(self.manifest["run"]["keys"])
        rows = [row for key in keys for row in [("Key", key)] * (len(keys) > 1) + self._rows(key)]
        if BAD_RECORDS in self.manifest["sidecars"]:
            rows.append(("Bad records", f"listed in {Places(self.prefix).sidecar(BAD_RECORDS)}"))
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
        vocabulary = ", ".join(filter(None, [described["tokenizer"], described["dtype"]]))
        rows = [("Documents", f"{counts['written']:,}"), ("Tokens", f"{tokens:,} ({vocabulary})")]
        if text_bytes := sum(pair["text_bytes"] for pair in pairs):
            encoded = tokens - padding - other.get(PADDED, 0) + other.get(TRUNCATED, 0)
            rows.append(("Bytes a token", f"{text_bytes / encoded:.2f}"))
        if length := pairs[0]["promises"]["packed_length"]:
            kept = f"{tokens - padding:,} tokens kept, {padding:,} padded ({padding / tokens:.2%})"
            rows.append(("Packed", f"{tokens // length:,} rows of {length:,}: {kept}"))
        for split in dict.fromkeys(pair["split"] for pair in pairs) if len(pairs) > 1 else ():
            shards = [pair["tokens"] for pair in pairs if pair["split"] == split]
            rows.append((f"  {split} ", f"{sum(shards):,} tokens in {len(shards):,} shard{'s' * (len(shards) > 1)}"))
        dropped = [f"{count:,} ({reason})" for reason, count in counts["dropped"].items()]
        dropped += [f"{other[TRUNCATED]:,} {TRUNCATED}"] if TRUNCATED in other else []
        rows.append(("Dropped", ", ".join(dropped) or "nothing"))
        others = [f"{what}: {count:,}" for what, count in other.items() if what != TRUNCATED]
        return rows + [("" if number else "Counted", line) for number, line in enumerate(others)]
