import json
import tracemalloc
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from databundle import DataBundleError, ResumableSampler
from databundle.tools import sampler as module


def together(length, world_size, **options):
    """What the ranks take, in the order of the steps."""
    samplers = [ResumableSampler(length, rank=rank, world_size=world_size, **options) for rank in range(world_size)]
    taken = [list(sampler) for sampler in samplers]
    assert [len(each) for each in taken] == [len(sampler) for sampler in samplers]
    return [each[step] for step in range(len(taken[0])) for each in taken if step < len(each)], samplers


def test_the_order_of_a_seed_is_fixed():
    assert list(ResumableSampler(10, seed=1, epochs=2)) == [1, 0, 4, 5, 9, 6, 3, 7, 2, 8, 8, 7, 5, 4, 6, 2, 9, 0, 1, 3]
    assert list(ResumableSampler(3, seed=None, epochs=2)) == [0, 1, 2, 0, 1, 2]


def test_each_epoch_and_seed_is_another_permutation():
    orders = [np.reshape(list(ResumableSampler(1000, seed=seed, epochs=2)), (2, -1)) for seed in (0, 1)]
    orders = np.vstack([*orders, np.arange(1000)])
    assert (np.sort(orders) == np.arange(1000)).all()
    assert np.abs(np.corrcoef(orders) - np.eye(5)).max() < 0.12


def test_stopping_on_2_ranks_and_resuming_on_4_repeats_and_skips_nothing():
    whole = list(ResumableSampler(250, seed=5, epochs=2))
    before, samplers = together(250, 2, seed=5, epochs=2)
    for trained in range(0, 501, 20):
        state = json.loads(json.dumps(samplers[0].state(trained)))
        after, _ = together(250, 4, seed=5, epochs=2, start=state)
        assert before[:trained] + after == whole


@given(st.integers(1, 600), st.integers(1, 7), st.integers(1, 3), st.booleans(), st.data())
def test_ranks_take_the_positions_of_one_order_in_turn(length, world_size, epochs, drop_last, data):
    whole, start = list(ResumableSampler(length, epochs=epochs)), data.draw(st.integers(0, length * epochs))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "_BLOCK", 50)
        taken, samplers = together(length, world_size, start=start, epochs=epochs, drop_last=drop_last)
    left_over = (len(whole) - start) % world_size * drop_last
    assert taken == whole[start : len(whole) - left_over]
    assert {sampler.left_over for sampler in samplers} == {left_over}
    assert len(set(map(len, samplers))) == 1 or not drop_last


def test_memory_does_not_grow_with_the_length_or_the_start():
    tracemalloc.start()
    taken = list(islice(ResumableSampler(10**15, rank=3, world_size=8, start=10**14), 20_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(taken)) == 20_000 and 0 <= min(taken) < 10**13 < 9 * 10**14 < max(taken) < 10**15
    assert peak < 5 << 20


def test_an_endless_sampler():
    endless = ResumableSampler(300, rank=1, world_size=2, start=900, epochs=None)
    assert list(islice(endless, 300)) == list(ResumableSampler(300, epochs=5))[901::2]
    with pytest.raises(TypeError, match="no length"):
        len(endless)


def test_a_second_pass_is_the_same_and_warns_once(caplog):
    sampler = ResumableSampler(300)
    first = list(sampler)
    assert not caplog.text
    assert list(sampler) == list(sampler) == first
    assert caplog.text.count("pass it epochs") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 0}, "length must be an integer from 1"),
        ({"rank": 2, "world_size": 2}, "rank must be an integer from 0 to 1, not 2"),
        ({"rank": "0"}, "rank must be an integer"),
        ({"world_size": 0}, "world_size must"),
        ({"epochs": 0.5}, "epochs must"),
        ({"start": -1}, "start must"),
        ({"start": 11}, "past the 10 samples of epochs=1"),
        ({"start": {"step": 3}}, "not what state"),
        ({"start": ResumableSampler(11).state(4)}, "length was 11 .* now 10"),
        ({"start": ResumableSampler(10, seed=1).state(4)}, "seed was 1 .* now 0"),
    ],
)
def test_wrong_arguments(options, message):
    with pytest.raises(DataBundleError, match=message):
        ResumableSampler(**{"length": 10, **options})


@pytest.mark.parametrize("trained", [4, 10, 104])
def test_a_count_that_the_ranks_cannot_have_reached(trained):
    with pytest.raises(DataBundleError, match="Count from sampler"):
        ResumableSampler(100, world_size=4, start=8).state(trained)
