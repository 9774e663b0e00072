"""A program written against a release keeps working."""

import json
from pathlib import Path

import pytest

from databundle.scripts.main import COMMANDS, parse

PINNED = [entry for path in sorted(Path(__file__).parent.glob("*.json")) for entry in json.loads(path.read_text())]
REQUIRED = {"preprocess": [], "compare": ["--input", "x", "--tokenizers", "x"], "merge": ["x", "--output-prefix", "x"]}


def takes_every_old_call(old, new):
    by_place = [
        [each for each in side if each[1] in ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")] for side in (old, new)
    ]
    same_places = [each[0] for each in by_place[0]] == [each[0] for each in by_place[1]][: len(by_place[0])]
    now = {name: (kind, default) for name, kind, default in new}
    kept = all(
        name in now and now[name][0] in (kind, "POSITIONAL_OR_KEYWORD") and default in (None, now[name][1])
        for name, kind, default in old
    )
    added = [now[name] for name in now.keys() - {each[0] for each in old}]
    return same_places and kept and all(default is not None or kind.startswith("VAR_") for kind, default in added)


def test_the_comparison_of_signatures_can_fail():
    a, b, c = (["a", "POSITIONAL_OR_KEYWORD", None], ["b", "POSITIONAL_OR_KEYWORD", "1"], ["c", "KEYWORD_ONLY", "2"])
    assert takes_every_old_call([a, b], [a, b, c])
    changed = [[a], [b, a], [a, [*b[:2], "2"]], [a, ["b", "KEYWORD_ONLY", "1"]], [a, b, [*c[:2], None]]]
    assert not any(takes_every_old_call([a, b], new) for new in changed)


def test_every_public_name_takes_the_calls_that_it_took(recorder):
    now, pinned = recorder.signatures(), [entry[1:] for entry in PINNED if entry[0] == "signatures"]
    assert len(pinned) > 300
    assert [name for name, _ in pinned if name not in now] == []
    assert [name for name, old in pinned if old is not None and not takes_every_old_call(old, now[name])] == []


@pytest.mark.parametrize("command", sorted({entry[0] for entry in PINNED} - {"signatures"}))
def test_every_flag_and_abbreviation_keeps_its_meaning(recorder, capsys, command):
    assert command in COMMANDS
    now = recorder.flags(command)
    for flag, pinned in (entry[1:] for entry in PINNED if entry[0] == command):
        assert (now[flag]["dest"], now[flag]["default"]) == (pinned["dest"], pinned["default"])
        assert set(pinned["words"]) <= set(now[flag]["words"])

    def meaning(*words):
        required = REQUIRED.get(command, ["x"]) + ["--output-prefix", "x"] * (command == "blend")
        try:
            return vars(parse([command, *required, *words])) | {"argv": None}
        except SystemExit as stop:
            assert not stop.code, capsys.readouterr().err
            return "help"

    for flag, pinned in (entry[1:] for entry in PINNED if entry[0] == command):
        wanted = meaning(flag, *pinned["words"][:1])
        for size in range(len(pinned["shortest"]), len(flag)):
            assert meaning(flag[:size], *pinned["words"][:1]) == wanted, flag[:size]
