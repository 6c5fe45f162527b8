"""The files in `pickles` hold what `sum_tree` and `memory` make, in each format there has been."""

import copy
import io
import pickle
import types
from pathlib import Path

import numpy as np
import pytest

from nbreplay.compat.dqn import ReplayMemory
from nbreplay.compat.sumtree import SumTree


def sum_tree():
    tree = SumTree(10, beta_anneal=0.1, seed=0)
    for number in range(13):
        tree.update_prio(number % 5, tree.append({"number": number}))
    tree.step_beta()
    tree.note = "a user's own"
    return tree


def use_sum_tree(tree):
    return tree.note, tree.append(1), tree.update_prio(2, 0), tree.sample(7), str(tree)


def memory():
    sizes = dict(max_replay_memory=7, train_batch_size=9, screen_height=1, screen_width=2)
    choices = dict(screen_order="hws", use_color_input=False, minibatch_random=True)
    made = ReplayMemory(types.SimpleNamespace(screen_history=2, **sizes, **choices), "u1", 1, 2, 0)
    for t in range(10):
        made.add([t, -t], t, [[t, t + 1]], t == 5)
    return made


def use_memory(made):
    made.add([0, 0], 0, [[7, 7]], False)
    return [np.asarray(a).tolist() for a in (*made.get_minibatch(), made.history_buffer)]


each_kind = pytest.mark.parametrize(
    ("make", "use"), [(sum_tree, use_sum_tree), (memory, use_memory)], ids=["sum_tree", "memory"]
)


@each_kind
@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda made: pickle.loads(pickle.dumps(made))]
)
def test_a_copy_goes_on_as_the_original_does(make, use, clone):
    original = make()
    assert use(clone(original)) == use(original)


@each_kind
@pytest.mark.parametrize("version", [1])
def test_every_format_still_loads(make, use, version):
    stored = Path(__file__).with_name("pickles") / f"{make.__name__}.{version}.pickle"
    assert use(pickle.loads(stored.read_bytes())) == use(make())


@each_kind
def test_a_newer_format_is_refused(make, use):
    made = make()
    with pytest.raises(ValueError, match="format 1 at most, got 2"):
        made.__setstate__(made.__getstate__() | {"format": 2})
    assert use(made) == use(make())


def test_a_step_that_is_added_while_it_is_pickled_is_wholly_left_out():
    made = memory()

    class Interrupted(pickle.Pickler):
        def reducer_override(self, value):
            if isinstance(value, np.dtype):  # The state has been taken, and is being written.
                made.add([99, 99], 99, [[99, 99]], False)
            return NotImplemented

    Interrupted(file := io.BytesIO()).dump(made)
    assert 99 in made.rewards
    assert use_memory(pickle.loads(file.getvalue())) == use_memory(memory())
