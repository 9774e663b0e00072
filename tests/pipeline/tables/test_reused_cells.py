"""A caller may change a list or array after handing it over, or after reading it."""

import numpy as np
import pytest

from databundle import DataSet, Instance

KINDS = {
    "list": (lambda n: [n], lambda cell: cell),
    "array": (lambda n: np.array([n]), lambda cell: cell),
    "matrix": (lambda n: np.array([[n]]), lambda cell: cell[0]),
    "bytes": (lambda n: bytearray([n]), lambda cell: cell),
    "nested": (lambda n: {"a": ([[n]], "b")}, lambda cell: cell["a"][0][0]),
}
pytestmark = pytest.mark.parametrize(("make", "inside"), KINDS.values(), ids=KINDS)


def test_appended_and_assigned_cells_are_copied_both_ways(make, inside):
    dataset, cell = DataSet({"x": [make(0), make(0)]}), make(0)
    steps = [
        lambda: dataset["x"].__setitem__(0, cell),
        lambda: dataset.__setitem__(1, {"x": cell}),
        lambda: dataset.append(Instance(x=cell)),
        lambda: dataset.append({"x": make(0)}) or dataset["x"].__setitem__(3, cell),
    ]
    for inside(cell)[0], step in enumerate(steps, 1):
        step()
    for read in [cell, *dataset["x"], *dataset["x"][:], *(dataset[row]["x"] for row in range(4))]:
        inside(read)[0] = 99
    assert [inside(row["x"])[0] for row in dataset] == [1, 2, 3, 4]


def test_a_function_or_generator_may_reuse_its_buffer(make, inside):
    dataset, cell = DataSet({"n": range(5)}), make(0)

    def filled(n):
        inside(cell)[0] = n
        return cell

    dataset.apply_field(filled, "n", "a")
    dataset.apply_field_more(lambda n: {"b": filled(n)}, "n")
    dataset.add_field("c", map(filled, range(5)))
    assert [[inside(cell)[0] for cell in dataset[name]] for name in "abc"] == [[0, 1, 2, 3, 4]] * 3
