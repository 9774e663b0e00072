import json
import re

import pytest


def test_summary(cli):
    status, out, _ = cli("vocab", "20B")
    facts = dict(re.split("  +", line) for line in out.splitlines())
    assert (status, facts["size"], facts["padded size"].split()[0]) == (0, "50277", "50304")
    assert (facts["EOD"], facts["PAD"], facts["CLS"]) == ('0 "<|endoftext|>"', '1 "<|padding|>"', "none")
    assert "50432" in cli("vocab", "20B", "--model-parallel-size", 2).out


def test_text_shows_parts_of_characters_as_bytes(cli):
    lines = cli("vocab", "20B", "--text", "\ngood job哪").out.splitlines()
    assert lines == ['  187  "\\n"', '12311  "good"', ' 2628  " job"', '20833  "\\xe5\\x93"', '  105  "\\xaa"']


def test_dumps_have_one_harmless_line_for_each_id(cli):
    text, as_json = (cli("vocab", "gpt2", "--dump", kind).out for kind in ("text", "json"))
    assert len(text.splitlines()) == 50257
    assert (text + as_json).replace("\n", "").isprintable()
    assert json.loads(as_json)[262] == {"id": 262, "token": "Ġthe", "text": " the", "bytes": "20746865"}


@pytest.mark.parametrize(("args", "status"), [(["byte", "--model-parallel-size", 0], 2), (["absent.json"], 1)])
def test_bad_arguments(cli, args, status):
    outcome = cli("vocab", *args)
    assert (outcome.status, outcome.out, outcome.err.startswith("error: ")) == (status, "", True)
