"""Runs the examples of the README and the docs, each page in a folder of its own."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(python|bash)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_examples_run(page, cli, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    namespace = {"__name__": "__main__"}
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, code in BLOCK.findall(page.read_text()):
        lines = code.replace("\\\n", " ").splitlines()
        if language == "python":
            exec(compile(code, str(page), "exec"), namespace)
        elif all(line.startswith("databundle ") and not re.search(r"[|>*$;&]", line) for line in lines):
            for line in lines:  # In this process, which saves each command's start-up.
                outcome = cli(*shlex.split(line, comments=True)[1:])
                assert outcome.status == 0, f"{line}\n{outcome.err}"
        else:
            subprocess.run(["bash", "-e", "-c", code], env=environment, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(
        r"\]\((?!https?:|#)([^)#]+)", re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_job_array_example(cli, tmp_path, pairs_in):
    settings = {"INPUT": str(ROOT / "examples/sample.jsonl"), "PREFIX": "array/a", "SHARES": "1"}
    environment = os.environ | settings | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for step in ({"SLURM_ARRAY_TASK_ID": "0"}, {}):
        subprocess.run(["bash", ROOT / "examples/job_array.sbatch"], env=environment | step, check=True)
    assert sorted(pairs_in("array")) == ["a_00000_text_document.bin", "a_00000_text_document.idx"]
