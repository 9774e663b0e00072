import ast
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OUTER = {"loaders", "pipes", "scripts"}


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("databundle."))


@pytest.mark.parametrize("folder", ["pipeline", "loaders", "pipes"])
def test_imports_run_one_way(folder):
    files = list((ROOT / folder).rglob("*.py"))
    assert files
    assert [(str(path), layer) for path in files for layer in imported_layers(path) if layer in OUTER - {folder}] == []


def test_no_script_hides_a_standard_module():
    assert {path.stem for path in (ROOT / "scripts").glob("*.py")} & sys.stdlib_module_names == set()
