"""Runs the notebooks of examples/ on a real kernel. They share one, as starting it takes longer than they do."""

import ast
import os
import shutil
import sys
from pathlib import Path

import nbclient
import nbformat

EXAMPLES = Path(__file__).parents[1] / "examples"
TASKS = ["sentence_pairs", "tagging", "translation"]


def shown(notebook):
    return [output.data for cell in notebook.cells for output in cell.get("outputs", []) if "data" in output]


def test_the_notebooks_run(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    shutil.copytree(EXAMPLES / "data", tmp_path / "data")
    notebooks = {path.stem: nbformat.read(path, as_version=4) for path in sorted(EXAMPLES.glob("*.ipynb"))}
    together = nbformat.v4.new_notebook(metadata=notebooks["notebook"].metadata)
    for name, notebook in notebooks.items():
        assert not any(cell.get("outputs") for cell in notebook.cells)
        for cell in notebook.cells:
            cell.id = f"{name}-{cell.id}"
        together.cells += [nbformat.v4.new_code_cell("%reset -f"), *notebook.cells]
    nbclient.execute(together, cwd=tmp_path, timeout=120)

    first = shown(notebooks["notebook"])
    assert "<b>train</b> has 3 instances" in first[0]["text/html"] and "input_ids" in first[1]["text/html"]
    assert [data["text/plain"] for data in first[2:]] == ["(2, 25)", "'The café opens at nine.'"]
    pair, labels, shapes = (ast.literal_eval(shown(notebooks[name])[-1]["text/plain"]) for name in TASKS)
    assert pair.endswith("boiled over, since [SEP] The cooks watched the soup closely. [SEP]")
    assert labels == [-100, 1, 2, -100, -100, 0, 0, 5, -100, -100, -100, 0, -100]
    assert sorted(shapes) == [(1, 3), (1, 25), (2, 17), (4, 10)]
