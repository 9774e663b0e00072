"""How two descriptions of a run differ, in words."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from databundle.store.manifest import USUAL_FORMAT

_DIFFERENCES_SHOWN = 10
_LONGEST_SHOWN = 200


def name_differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Indented lines, for a message."""
    found = list(dict.fromkeys(_differences(_by_subject(before), _by_subject(now), "")))
    more = len(found) - _DIFFERENCES_SHOWN
    return "".join(f"\n  {line}" for line in found[:_DIFFERENCES_SHOWN]) + f"\n  and {more} more" * (more > 0)


def _by_subject(run: Mapping[str, Any]) -> dict[str, Any]:
    subjects = {name: value for name, value in run.items() if name not in ("keys", "readings")}
    subjects.setdefault("format", USUAL_FORMAT)
    subjects["columns"] = [column["name"] for column in run.get("columns", ())]
    for key, described in run["keys"].items():
        # All else about a key follows from these.
        subjects[f"tokenizer for {key}"] = f"{described['tokenizer']} ({(described['fingerprint'] or '')[:8]})"
        subjects[f"field for {key}"], subjects[f"special ids for {key}"] = (
            described["field"],
            str(described["special_ids"]),
        )
    for number, reading in enumerate(run["readings"], 1):
        subjects |= {f"input {name}": file for name, file in reading["inputs"].items()}
        subjects |= {f"split {name}": arrangement for name, arrangement in reading["splits"].items()}
        its = f" of input {number}" * (number > 1)
        subjects[f"reading option{its}"] = reading["load"]
        subjects[f"steps{its}"] = " | ".join(pipe["pipe"] for pipe in reading["pipes"])
        subjects |= {
            f"step {number} of {name}": {"pipe": step["pipe"], **step.get("arguments", {}), "over": step.get("over")}
            for name, steps in reading.get("steps", {}).items()
            for number, step in enumerate(steps, 1)
        }
        for pipe in reading["pipes"]:
            facts = {name: value for name, value in pipe.items() if name not in ("pipe", "arguments", "fingerprint")}
            subject = f"step {pipe['pipe']}{its}"
            while subject in subjects:
                subject += " again"
            subjects[subject] = {**pipe.get("arguments", {}), **facts}
    return subjects


def _differences(before: Any, now: Any, subject: str) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        for name in {**before, **now}:
            inner = f"{subject}, {name}" if subject else name
            if name in before and name in now:
                yield from _differences(before[name], now[name], inner)
            else:
                yield f"{inner}: {'new' if name in now else 'gone'}"
    elif before != now and any(isinstance(each, str) and len(each) > _LONGEST_SHOWN for each in (before, now)):
        yield f"{subject}: has changed"
    elif before != now:
        yield f"{subject}: was {json.dumps(before)}, is now {json.dumps(now)}"
