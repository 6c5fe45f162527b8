"""Drives the engine and the naive model through the same random calls, on tiny rings."""

import copy
import math
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbreplay as nr
from helpers import assert_same, refused
from naive import NaiveBuffer
from nbreplay import kernels

CALLS = 60

selectors = st.just(nr.Uniform()) | st.builds(
    nr.Prioritized,
    alpha=st.sampled_from([0.6, 0.0, 1.0, 2.0]),
    beta=st.sampled_from([0.4, 0.0, 1.0]),
    eps=st.sampled_from([0.0, 1e-6, 0.5]),
    initial=st.sampled_from(["max", "max", 0.0, 2.5, math.inf]),
    stratified=st.booleans(),
    normalize=st.sampled_from(["batch", "buffer", None]),
    zero_on_sample=st.booleans(),
)


@st.composite
def transition_views(draw):
    n_step = draw(st.integers(1, 5))
    return nr.Transitions(
        n_step,
        draw(st.sampled_from([0.5, 0.99, 1.0, 0.0])),
        frame_stack=draw(st.integers(1, 5)),
        stacked=draw(st.booleans()),
        stack_axis=draw(st.sampled_from([0, -1])),
        padding=draw(st.sampled_from(["zero", "repeat"])),
        autoreset=draw(st.sampled_from([None, "next_step", "same_step"])),
        min_length=draw(st.sampled_from([1, 1, n_step, (n_step + 1) // 2])),
    )


# The last is too wide to share a row with the other fields.
frames = st.sampled_from([((), "i8"), ((3,), "u1"), ((2, 3), "f4"), ((5,), "f2"), ((1100,), "u1")])


class Environment:
    """Frames come from a small alphabet, so that equal ones meet by chance."""

    def __init__(self, rng, view, shape, dtype, reward_shape):
        self.rng, self.shape, self.dtype, self.reward_shape = rng, shape, dtype, reward_shape
        self.depth = view.frame_stack if getattr(view, "stacked", False) else 1
        self.axis, self.joins = getattr(view, "stack_axis", 0), bool(shape) and rng.random() < 0.5
        self.end_chance = rng.choice([0.03, 0.2, 0.6])
        self.frames, self.ended = self._fresh(), False

    def _fresh(self):
        size = (self.depth, *self.shape)
        return list(self.rng.integers(0, 4, size).astype(self.dtype))

    def _observe(self):
        if self.depth == 1:
            return self.frames[0]
        return (np.concatenate if self.joins else np.stack)(self.frames, self.axis)

    def step(self):
        rng = self.rng
        if rng.random() < (0.6 if self.ended else 0.08):
            self.frames = self._fresh()
        obs, (terminated, truncated) = self._observe(), rng.random(2) < self.end_chance / 2
        self.ended = terminated or truncated
        jumps = self.ended and rng.random() < 0.4
        self.frames = self._fresh() if jumps else [*self.frames[1:], self._fresh()[0]]
        return {
            "obs": obs,
            "action": rng.integers(0, 100, 2, np.int16),
            "reward": rng.integers(-8, 9, self.reward_shape).astype(np.float32),
            "next_obs": self._observe(),
            "terminated": terminated,
            "truncated": truncated,
            "note": np.float64(rng.random()),
        }


def stacked(steps):
    return {key: np.stack([step[key] for step in steps]) for key in steps[0]}


class Pair:
    """Each public method makes one random call on both buffers."""

    def __init__(self, seed, view, selector, streams, spare_rows, frame):
        self.rng = rng = np.random.default_rng(seed)
        self.count, self.has_axis = streams or 1, streams is not None
        least = getattr(view, "n_step", 0) + getattr(view, "frame_stack", 1)
        capacity = (least + spare_rows) * self.count + rng.integers(self.count)
        template = Environment(rng, view, *frame, reward_shape=[(), (2,)][rng.integers(2)])
        fields = {key: nr.Field(v.shape, v.dtype) for key, v in template.step().items()}
        self.environments = [copy.copy(template) for _ in range(self.count)]
        self.model = NaiveBuffer(capacity, view, selector, self.count)
        self.buffer = nr.ReplayBuffer(
            capacity, fields, view=view, selector=selector, streams=streams, seed=seed
        )

    def _priorities(self, shape):
        return self.rng.choice([0.0, 0.25, 1.0, 3.0, 1e3], shape) * self.rng.choice([1, 1.37])

    def _issued_ids(self):
        """Mostly recent, with repeats and some dead."""
        recent = sorted(self.model.issued_ids())[-2 * self.model.rows * self.count :]
        return self.rng.choice(recent, self.rng.integers(1, 8)) if recent else np.zeros(0, int)

    def _streams(self):
        """A `stream=` argument, the streams that it names, and whether values have their axis."""
        some = self.rng.permutation(self.count)[: self.rng.integers(1, self.count + 1)].tolist()
        mask = np.isin(np.arange(self.count), some)
        ways = [(None, range(self.count), self.has_axis), (some[0], some[:1], False)]
        ways += [(some, some, True), (mask, sorted(some), True)]
        return ways[self.rng.integers(len(ways))]

    def _store(self, times):
        argument, streams, has_axis = self._streams()
        steps = [[self.environments[i].step() for i in streams] for _ in range(times)]
        priorities = self._priorities((times, len(streams))) if self.rng.random() < 0.5 else None
        for t, j in np.ndindex(times, len(streams)):
            priority = None if priorities is None else priorities[t, j]
            self.model.add(streams[j], steps[t][j], priority)
        values = [stacked(step) if has_axis else step[0] for step in steps]
        if priorities is not None and not has_axis:
            priorities = priorities[:, 0]
        return values, argument, priorities

    def add(self):
        (step,), stream, priorities = self._store(1)
        self.buffer.add(step, stream=stream, priority=None if priorities is None else priorities[0])

    def extend(self):
        steps, stream, priorities = self._store(self.rng.integers(1, self.model.rows + 4))
        self.buffer.extend(stacked(steps), stream=stream, priority=priorities)

    def add_by_kernel(self):
        stream = self.rng.integers(self.count)
        step = self.environments[stream].step()
        priority = self._priorities(()) if self.rng.random() < 0.5 else None
        self.model.add(stream, step, priority)
        kernels.add(self.buffer.state, stream, tuple(step.values()), priority)

    def extend_with_a_bad_last_priority(self):
        step = self.environments[0].step()
        with refused(self.buffer, ValueError, "priority"):
            self.buffer.extend(stacked([step] * 3), stream=0, priority=[1, 2, -1])

    def end_episode(self):
        argument, streams, _ = self._streams()
        for stream in streams:
            self.model.end_episode(stream)
        if isinstance(argument, int):
            kernels.end_episode(self.buffer.state, argument)
        else:
            self.buffer.end_episode(argument)

    def sample(self):
        if not self.model.items():
            with refused(self.buffer, nr.EmptyBufferError, "nothing to sample"):
                self.buffer.sample(1)
            return
        beta, overrides = [None, 0.7][self.rng.integers(2)], {}
        if isinstance(self.model.view, nr.Transitions) and self.rng.random() < 0.5:
            overrides = dict(n_step=self.rng.integers(1, self.model.view.n_step + 1), gamma=0.25)
        batch = self.buffer.sample((2, 5), beta=beta, **overrides)
        chances = self.model.probabilities()
        for i, ids in enumerate(batch["id"].tolist()):
            assert all(chances[item] > 0 for item in ids)
            assert batch["weight"][i] == pytest.approx(self.model.weights(ids, beta), rel=1e-6)
            self._compare({key: value[i] for key, value in batch.items()}, ids, **overrides)
        self.model.note_drawn(batch["id"].ravel().tolist())

    def update_priorities(self):
        ids = self._issued_ids()
        priorities = self._priorities(len(ids))
        if self.rng.random() < 0.5:
            live = self.buffer.update_priorities(ids, priorities)
        else:
            live = kernels.update_priorities(self.buffer.state, ids, priorities)
        assert live == self.model.update_priorities(ids.tolist(), priorities.tolist())

    def update(self):
        ids = self._issued_ids()
        notes = self.rng.random(len(ids))
        assert self.buffer.update(ids, note=notes) == self.model.update(ids.tolist(), "note", notes)

    def get_a_dead_id(self):
        if dead := sorted(set(self.model.issued_ids()) - set(self.model.items())):
            with refused(self.buffer, KeyError, "names no item"):
                self.buffer.get([self.rng.choice(dead[-10:])])

    def reset_max_priority(self):
        self.model.reset_max_priority()
        self.buffer.reset_max_priority()

    def clear(self):
        self.model.clear()
        self.buffer.clear()

    def go_on_with_a_copy(self):
        self.buffer = copy.deepcopy(self.buffer)

    def _compare(self, batch, ids, **overrides):
        expected = self.model.get(ids, **overrides)
        assert list(batch) == [*expected, "id", "weight"]
        for key, value in expected.items():
            if key in ("reward", "discount"):
                np.testing.assert_allclose(batch[key], value, rtol=1e-6, atol=1e-12)
            else:
                assert_same(batch[key], value)

    def check(self):
        chances, issued = self.model.probabilities(), self.model.issued_ids()
        ids = list(chances)
        assert self.buffer.ids().tolist() == ids
        assert len(self.buffer) == kernels.size(self.buffer.state) == len(ids)
        assert self.buffer.stats() == {**self.model.counts, "bytes": self.buffer.nbytes}
        expected = [chances.get(item, 0.0) for item in issued]
        np.testing.assert_allclose(self.buffer.probabilities(issued), expected, rtol=1e-12)
        if ids:
            self._compare(self.buffer.get(ids), ids)


SHARES = {
    Pair.add: 12,
    Pair.add_by_kernel: 6,
    Pair.extend: 3,
    Pair.sample: 5,
    Pair.update_priorities: 4,
    Pair.end_episode: 2,
    Pair.update: 1,
    Pair.extend_with_a_bad_last_priority: 1,
    Pair.get_a_dead_id: 1,
    Pair.reset_max_priority: 1,
    Pair.go_on_with_a_copy: 0.3,
    Pair.clear: 0.3,
}


@pytest.mark.parametrize(
    "views", [st.just(nr.Steps()), transition_views()], ids=["steps", "n_step"]
)
@given(
    data=st.data(),
    seed=st.integers(0, 2**32),
    selector=selectors,
    streams=st.sampled_from([None, 1, 2, 3, 5]),
    spare_rows=st.sampled_from([0, 1, 2, 5, 9, 20]),
    frame=frames,
)
def test_random_calls_agree(views, data, seed, selector, streams, spare_rows, frame):
    pair = Pair(seed, data.draw(views), selector, streams, spare_rows, frame)
    shares = np.array(list(SHARES.values()))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "these steps need|most steps|an episode starts")
        for call in pair.rng.choice(list(SHARES), CALLS, p=shares / shares.sum()):
            call(pair)
            pair.check()
