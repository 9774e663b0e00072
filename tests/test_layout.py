"""Holds the order of the folders. Imports inside functions and under TYPE_CHECKING count like any other."""

import ast
import configparser
import graphlib
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = {
    "pipeline": "databundle",
    "loaders": "databundle.loaders",
    "pipes": "databundle.pipes",
    "scripts": "databundle.scripts",
}
# From the bottom up. Each imports only from itself and from the lines before its own.
FLOORS = [
    ["base"],
    ["execution"],
    ["arrays"],
    ["layout"],
    ["recipe"],
    ["vocab"],
    ["tokenizers"],
    ["tables"],
    ["store"],
    ["formats"],
    ["run"],
    ["tools"],
    ["analysis"],
    ["", "dataset", "collator"],  # The public top of pipeline/.
    ["loaders", "pipes"],
    ["scripts"],
]
HEIGHTS = {room: height for height, rooms in enumerate(FLOORS) for room in rooms}
MODULES = {
    ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts]).removesuffix(".__init__"): path
    for folder, package in PACKAGES.items()
    for path in (ROOT / folder).rglob("*.py")
}


def room_of(module):
    return module.partition(".")[2].partition(".")[0]


def imported_by(source):
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"Line {node.lineno} has a relative import"
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            names |= {name if name in MODULES else node.module for name in inner}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    return {name for name in names if name.partition(".")[0] == "databundle"}


@pytest.fixture(scope="module")
def imports():
    return {module: imported_by(path.read_bytes()) for module, path in MODULES.items()}


def test_hidden_imports_are_seen():
    source = "if TYPE_CHECKING:\n import databundle.run.job\ndef f():\n from databundle.base import storage, other"
    assert imported_by(source) == {"databundle.run.job", "databundle.base.storage", "databundle.base"}


def test_every_module_has_its_floor():
    assert set(map(room_of, MODULES)) == set(HEIGHTS)


def test_imports_lead_only_downwards(imports):
    wrong = [
        f"{module} imports {other}"
        for module, others in imports.items()
        for other in others
        if room_of(other) != room_of(module) and HEIGHTS[room_of(other)] >= HEIGHTS[room_of(module)]
    ]
    assert sorted(wrong) == []


@pytest.mark.parametrize("room", HEIGHTS)
def test_no_circle(imports, room):
    """One that left its folder would have to lead upwards somewhere."""
    within = {module: others for module, others in imports.items() if room_of(module) == room}
    try:
        graphlib.TopologicalSorter(within).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])), pytrace=False)


def test_every_package_is_installed():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    found = {name if path.name == "__init__.py" else name.rpartition(".")[0] for name, path in MODULES.items()}
    assert set(setup["options"]["packages"].split()) == found


def test_no_script_hides_a_standard_module():
    assert {path.stem for path in (ROOT / "scripts").glob("*.py")} & sys.stdlib_module_names == set()
