"""A slow, obvious replay buffer. It keeps every step whole, for ever, and shares no code with ours.

Steps are flat dicts of arrays that already have their fields' dtypes.
"""

import dataclasses
import math

import numpy as np

import nbreplay as nr


@dataclasses.dataclass
class Record:
    step: dict
    row: int
    priority: float
    silenced: bool = False  # By zero_on_sample.


@dataclasses.dataclass
class Episode:
    first_row: int
    records: list = dataclasses.field(default_factory=list)
    is_open: bool = True


@dataclasses.dataclass
class Stream:
    written: int = 0
    episodes: list = dataclasses.field(default_factory=list)
    final_obs: bytes | None = None  # Set while a filler step may follow.


class NaiveBuffer:
    def __init__(self, capacity, view, selector, streams=1):
        self.view, self.selector, self.rows = view, selector, capacity // streams
        self.streams = [Stream() for _ in range(streams)]
        self.max_priority = 1.0
        self.counts = dict(inserts=0, samples=0, dropped_updates=0, episodes=0, breaks=0)

    def add(self, number, step, priority=None):
        stream, step = self.streams[number], dict(step)
        if isinstance(self.view, nr.Steps):
            stream.episodes.append(Episode(stream.written, is_open=False))
            row, stream.written = stream.written, stream.written + 1
        elif (row := self._place_transition(number, step)) is None:
            return
        if priority is None:
            initial = getattr(self.selector, "initial", "max")
            priority = self.max_priority if initial == "max" else initial
        else:
            self.max_priority = max(self.max_priority, priority)
        stream.episodes[-1].records.append(Record(step, row, priority))
        self.counts["inserts"] += 1

    def _place_transition(self, number, step):
        stream, obs = self.streams[number], step["obs"].tobytes()
        final_obs, stream.final_obs = stream.final_obs, None
        if self.view.autoreset == "next_step" and obs == final_obs:
            return None
        if self._is_open(stream):
            last = stream.episodes[-1].records[-1].step
            if obs != last["next_obs"].tobytes():
                self.end_episode(number)
                self.counts["breaks"] += 1
        whole = self.view.frame_stack if self.view.stacked else 1
        if not self._is_open(stream):
            stream.episodes.append(Episode(stream.written))
            stream.written += whole
        row = stream.written - 1
        stream.written += 1 if self.is_shifted(step) else whole
        if step["terminated"] or step["truncated"]:
            stream.episodes[-1].is_open, stream.final_obs = False, step["next_obs"].tobytes()
            self.counts["episodes"] += 1
        return row

    def is_shifted(self, step):
        if not self.view.stacked or self.view.frame_stack == 1:
            return True
        obs, next_obs = (
            np.split(step[key], self.view.frame_stack, self.view.stack_axis)
            for key in ("obs", "next_obs")
        )
        return all(map(np.array_equal, obs[1:], next_obs[:-1]))

    def _is_open(self, stream):
        return bool(stream.episodes) and stream.episodes[-1].is_open

    def end_episode(self, number):
        stream = self.streams[number]
        if self._is_open(stream):
            stream.episodes[-1].is_open = False
            stream.episodes[-1].records[-1].step["truncated"] = np.True_
            self.counts["episodes"] += 1

    def clear(self):
        for stream in self.streams:
            stream.episodes = []

    def items(self):
        """The episode and the position in it of each live item, by id."""
        n_step, frames, min_length = (
            getattr(self.view, name, 1) for name in ("n_step", "frame_stack", "min_length")
        )
        found = {}
        for number, stream in enumerate(self.streams):
            for episode in stream.episodes:
                for t, record in enumerate(episode.records):
                    window = episode.records[t : t + n_step]
                    oldest_needed = max(episode.first_row, record.row - frames + 1)
                    if (
                        len(window) >= (n_step if episode.is_open else min_length)
                        and oldest_needed >= stream.written - self.rows
                    ):
                        found[record.row * len(self.streams) + number] = episode, t
        return dict(sorted(found.items()))

    def records(self):
        return {item: episode.records[t] for item, (episode, t) in self.items().items()}

    def issued_ids(self):
        count = len(self.streams)
        return [row * count + i for i, s in enumerate(self.streams) for row in range(s.written)]

    def get(self, ids, n_step=None, gamma=None):
        items = self.items()
        built = [self._item(*items[item], n_step, gamma) for item in ids]
        return {key: np.stack([item[key] for item in built]) for key in built[0]}

    def _item(self, episode, t, n_step, gamma):
        steps = [record.step for record in episode.records]
        if isinstance(self.view, nr.Steps):
            return steps[t]
        gamma = self.view.gamma if gamma is None else gamma
        window = steps[t : t + (n_step or self.view.n_step)]
        return {
            **window[0],
            "obs": self._stack(steps, t, "obs"),
            "reward": sum(gamma**i * step["reward"].astype(float) for i, step in enumerate(window)),
            "next_obs": self._stack(steps, t + len(window) - 1, "next_obs"),
            "terminated": window[-1]["terminated"],
            "truncated": window[-1]["truncated"],
            "discount": 0.0 if window[-1]["terminated"] else gamma ** len(window),
        }

    def _stack(self, steps, t, key):
        view = self.view
        if view.stacked or view.frame_stack == 1:
            return steps[t][key]
        first = steps[0]["obs"]
        padding = [first if view.padding == "repeat" else np.zeros_like(first)] * view.frame_stack
        history = [step["obs"] for step in steps[: t + 1]]
        if key == "next_obs":
            history.append(steps[t]["next_obs"])
        return np.stack((padding + history)[-view.frame_stack :], view.stack_axis)

    def update(self, ids, name, values):
        records = self.records()
        for item, value in zip(ids, values, strict=True):
            if item in records:
                records[item].step[name] = value
        return sum(item in records for item in ids)

    def update_priorities(self, ids, priorities):
        records = self.records()
        for item, priority in zip(ids, priorities, strict=True):
            if item in records:
                records[item].priority, records[item].silenced = priority, False
                self.max_priority = max(self.max_priority, priority)
            else:
                self.counts["dropped_updates"] += 1
        return sum(item in records for item in ids)

    def reset_max_priority(self):
        live = [record.priority for record in self.records().values() if not record.silenced]
        self.max_priority = max([1.0, *live])

    def _mass(self, record):
        if isinstance(self.selector, nr.Uniform):
            return 1.0
        if record.silenced:
            return 0.0
        if record.priority == math.inf:
            return math.inf
        return (record.priority + self.selector.eps) ** self.selector.alpha

    def probabilities(self):
        masses = {item: self._mass(record) for item, record in self.records().items()}
        if math.inf in masses.values():
            masses = {item: float(mass == math.inf) for item, mass in masses.items()}
        elif not any(masses.values()):
            masses = dict.fromkeys(masses, 1.0)
        return {item: mass / math.fsum(masses.values()) for item, mass in masses.items()}

    def weights(self, ids, beta=None):
        records, chances = self.records(), self.probabilities()
        if isinstance(self.selector, nr.Uniform) or self._mass(records[ids[0]]) == math.inf:
            return np.ones(len(ids))
        beta = self.selector.beta if beta is None else beta
        raw = {item: (len(chances) * p) ** -beta for item, p in chances.items() if p}
        weights = np.array([raw[item] for item in ids])
        largest = {"batch": weights.max(), "buffer": max(raw.values()), None: 1.0}
        return weights / largest[self.selector.normalize]

    def note_drawn(self, ids):
        self.counts["samples"] += len(ids)
        if getattr(self.selector, "zero_on_sample", False):
            records = self.records()
            for item in ids:
                records[item].silenced = True
