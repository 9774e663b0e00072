import datetime
import gc
import pickle
import threading
import weakref
from collections import Counter, OrderedDict, namedtuple
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from databundle import DataSet
from databundle.arrays.boxing import PICKLED
from databundle.arrays.cells import cell_reader, to_cells, to_column
from databundle.base.errors import InputError
from databundle.tables.snapshots import column_of_snapshots

Point = namedtuple("Point", "x y")


class Name(str):
    pass


def exact(value):
    """A form in which equal means the same types and values throughout."""
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value), [(exact(key), exact(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [exact(item) for item in value]
    return type(value), value if isinstance(value, set | frozenset | int | str) else repr(value)


texts = st.text(st.characters(exclude_categories=()), max_size=3)
flat_arrays = arrays.arrays(st.sampled_from(["i4", "f2", "?", "u2"]), st.integers(0, 3))
leaves = [st.none(), st.booleans(), st.integers(), st.floats(), texts, st.binary(max_size=2), flat_arrays, st.dates()]


def nested(inner):
    return [
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.fixed_dictionaries({"a": inner, "b": inner}),
        st.dictionaries(texts | st.integers(), inner, max_size=2),
        st.none() | inner,
    ]


anything = st.recursive(st.one_of(leaves), lambda inner: st.one_of(nested(inner)), max_leaves=6)
shapes = st.recursive(st.sampled_from(leaves), lambda inner: inner.flatmap(lambda s: st.sampled_from(nested(s))))


@settings(max_examples=4 * settings().max_examples)
@given(st.lists(anything, max_size=4) | shapes.flatmap(lambda shape: st.lists(shape, max_size=4)))
def test_cells_come_back_exactly(cells):
    column = to_column(cells)
    assert exact(to_cells(column)) == exact(cells)
    assert exact(to_cells(column[1:])) == exact(cells[1:])
    assert exact(list(map(cell_reader(column), range(len(cells))))) == exact(cells)
    copied = column_of_snapshots(iter(cells), PICKLED)
    assert str(copied.type) == str(column.type) and exact(to_cells(copied)) == exact(cells)


AWKWARD = {
    "tuples": [(1, 2), ()],
    "tuple and list": [(1,), [1]],
    "ints among floats": [1, 2.5],
    "bools among ints": [[True, 1], [0]],
    "big ints": [2**64, -(10**5000)],
    "differing keys": [{"a": 1}, {"b": None}],
    "key order": [{"a": 1, "b": 2}, {"b": 2, "a": 1}],
    "empty dicts": [{}, {}],
    "our own marks as keys": [{"\x1fjson": b"1"}, {"\x1fjson": b"2"}],
    "tags as keys": [{"tuple": [1]}, 1],
    "surrogates": ["\ud83d", "\ud83d" + "\ude00"],
    "flat arrays": [np.arange(3, dtype="u2"), None],
    "other arrays": [np.eye(2, dtype="f4").T, np.array(["a", "bc"])],
    "numpy scalars": [np.float32(1.5), np.str_("")],
    "lists of numpy scalars": [list(np.arange(2)), []],
    "sets": [{1, (2, 3)}, frozenset("a")],
    "mappings": [Counter("aab"), OrderedDict(b=1, a=2)],
    "moments": [datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC), datetime.time(1, 2)],
    "spans": [datetime.timedelta(1, 2, 3), range(1, 9, 2)],
    "numbers": [Decimal("1.10"), 1j],
    "bytes": [b"\xff", bytearray(b"a")],
}


@pytest.mark.parametrize("cells", AWKWARD.values(), ids=AWKWARD)
def test_awkward_cells_survive_every_route(cells, tmp_path):
    dataset = DataSet({"x": cells})
    dataset.apply_field(lambda cell: cell, "x", "eager", num_proc=2)
    dataset.apply_field(lambda cell: cell, "x", "lazy", lazy=True)
    dataset.save(tmp_path)
    for column in DataSet.load(tmp_path)[[1, 0]].get_all_fields().values():
        assert exact(column.content) == exact(cells[::-1])


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["a", None], pa.large_string()),
        ([[], [1]], pa.large_list(pa.int64())),
        ([[["a"]], None], pa.large_list(pa.large_list(pa.large_string()))),
        ([{"a": 1.0}], pa.struct({"a": pa.float64()})),
    ],
)
def test_ordinary_cells_have_ordinary_types(cells, kind):
    assert str(to_column(cells).type) == str(kind)


def test_arbitrary_objects_are_the_same_objects():
    loop = []
    loop.append(loop)
    cells = [threading.Lock(), Name("a"), Point(1, 2), lambda: 1, loop]
    dataset = DataSet({"x": cells})[[0, 1, 2, 3, 4]]
    dataset.apply_field(lambda cell: [cell], "x", "y")
    gc.collect()
    assert all(row["x"] is row["y"][0] is cell for row, cell in zip(dataset[:4], cells, strict=False))
    assert isinstance(dataset[4]["x"][0][0][0], list)


def test_objects_go_with_their_last_dataset():
    event = threading.Event()
    watched, part = weakref.ref(event), DataSet({"x": [event, 1]})[:1]
    del event
    gc.collect()
    assert part[0]["x"] is watched() is not None
    del part
    gc.collect()
    assert watched() is None


def test_objects_cross_processes_and_pickles():
    dataset = DataSet({"x": [Point(1, 2), Point(3, 4)]})
    dataset.apply_field(lambda point: Name(point.x), "x", "y", num_proc=2)
    row = pickle.loads(pickle.dumps(dataset))[1]
    assert exact([row["x"], row["y"]]) == exact([Point(3, 4), Name("3")])


def test_a_pickle_in_a_data_file_is_never_run():
    column = to_column([Point(1, 2)])
    (data,) = column.field(0).to_pylist()
    foreign = pa.array([data[:12] + b"0" * 32 + data[44:]])  # As another process would have written it.
    dataset = DataSet.from_arrow(pa.table({"x": pa.StructArray.from_arrays([foreign], column.type.names)}))
    with pytest.raises(InputError, match="another process"):
        dataset[0]


def test_a_type_may_show_late(small_batches):
    cells = {"lists": [[]] * 9000 + [["a"]], "numbers": [1] * 9000 + [0.5], "texts": [None] * 9000 + ["a"]}
    dataset = DataSet(cells)
    for name, column in cells.items():
        assert exact(dataset.apply_field(lambda cell: cell, name)[-2:]) == exact(column[-2:])
    assert dataset[[9000, 0]]["numbers"] == [0.5, 1]
    assert dataset.to_arrow().to_pydict() == cells
