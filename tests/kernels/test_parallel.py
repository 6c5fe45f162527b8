"""Kernels that really run at the same time."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

import nbreplay as nr
from nbreplay import kernels

pytestmark = pytest.mark.compiled


def test_prange_gives_what_a_plain_loop_gives():
    def use(tree, rngs, frames, first):
        drawn, stacks = np.zeros((len(rngs), 5), np.int64), np.zeros((len(rngs), 5, 2))
        for i in numba.prange(len(rngs)):
            kernels.tree_sample(tree, rngs[i], drawn[i])
            kernels.gather_frames(frames, first, drawn[i], stacks[i])
        return stacks

    tree, frames = kernels.make_tree(9), np.arange(1.0, 10)
    kernels.tree_build(tree, frames)
    rngs = np.stack([kernels.make_rng(seed) for seed in range(4)])
    expected = use(tree, rngs.copy(), frames, frames == 1)
    assert expected[..., 1].all()
    assert (
        numba.njit(parallel=True)(use)(tree, rngs, frames, frames == 1).tolist()
        == expected.tolist()
    )


@numba.njit(nogil=True)
def act(state, steps):
    for t in range(steps):
        kernels.add(state, 1, (t, 0, 0.0, t + 1, t % 50 == 49, False), t % 7)


PRIORITIZED = nr.Prioritized(normalize="buffer", zero_on_sample=True)
RACES = {
    "transitions": (nr.Transitions(3, frame_stack=2, length=2), PRIORITIZED),
    "sequences": (
        nr.Sequences(5, episode_end="terminated"),
        nr.Mixture([(nr.Uniform(), 1), (PRIORITIZED, 1), (nr.Recency(), 1)]),
    ),
    "ordered": (nr.Steps(), nr.Mixture([(nr.Fifo(), 1), (nr.Epochs(), 1)])),
}


@pytest.mark.bounds_checked
@pytest.mark.parametrize(("view", "selector"), RACES.values(), ids=RACES)
def test_writers_that_race_without_a_lock_stay_in_bounds(view, selector):
    """The items may be torn. A stray index raises `IndexError`."""
    fields = dict.fromkeys(("obs", "action", "reward", "next_obs"), nr.Field())
    fields |= dict.fromkeys(("terminated", "truncated"), nr.Field((), bool))
    buffer = nr.ReplayBuffer(100_000, fields, view=view, selector=selector, streams=2)
    act(buffer.state, 60_000)
    buffer.update_priorities(buffer.sample(32)["id"], np.ones(32))
    with ThreadPoolExecutor(2) as threads:
        actors = [threads.submit(act, buffer.state, 400_000) for _ in range(2)]
        while not all(actor.done() for actor in actors):
            with contextlib.suppress(KeyError, nr.EmptyBufferError):
                buffer.update_priorities(buffer.sample(32)["id"], np.ones(32))
    assert [actor.exception() for actor in actors] == [None, None]
