"""Baselines for the drop-ins, in plain Python: node objects, and loops over steps.

They are written for this race, and are not the originals. They do only what it times, unchecked.
"""

import collections
import random
from typing import Any

import numpy as np


class Node:
    __slots__ = ("children", "mass", "parent", "slot")

    def __init__(self, children: list["Node"], slot: int = -1) -> None:
        self.children, self.slot, self.mass, self.parent = children, slot, 0.0, None
        for child in children:
            child.parent = self


class Tree:
    def __init__(self, size: int, branching: int) -> None:
        level = self.leaves = [Node([], slot) for slot in range(size)]
        while len(level) > 1:
            level = [Node(level[i : i + branching]) for i in range(0, len(level), branching)]
        self.root = level[0]

    def set(self, slot: int, mass: float) -> None:
        """By differences, which is the quickest way, though it drifts."""
        node = self.leaves[slot]
        change = mass - node.mass
        while node is not None:
            node.mass += change
            node = node.parent

    def find(self, point: float) -> int:
        node = self.root
        while node.children:
            for child in node.children:
                if point < child.mass:
                    break
                point -= child.mass
            node = child
        return node.slot


class Prioritized:
    """Its keys are the whole numbers below `size`."""

    def __init__(self, size: int, exponent: float, maxfrac: float) -> None:
        self.tree, self.exponent, self.maxfrac = Tree(size, 16), exponent, maxfrac
        self.masses: dict[bytes, float] = {}
        self.holders: dict[bytes, list[int]] = collections.defaultdict(list)
        self.steps: dict[int, list[bytes]] = {}

    def _weigh(self, key: int) -> None:
        masses = [self.masses[step] for step in self.steps[key]]
        mean = sum(masses) / len(masses)
        self.tree.set(key, self.maxfrac * max(masses) + (1 - self.maxfrac) * mean)

    def __setitem__(self, key: int, stepids: np.ndarray) -> None:
        self.steps[key] = [row.tobytes() for row in stepids]
        for step in self.steps[key]:
            self.masses.setdefault(step, 1.0)
            self.holders[step].append(key)
        self._weigh(key)

    def __call__(self) -> int:
        return self.tree.find(random.random() * self.tree.root.mass)

    def prioritize(self, stepids: np.ndarray, priorities: np.ndarray) -> None:
        changed: set[int] = set()
        for row, priority in zip(stepids, priorities.tolist(), strict=True):
            step = row.tobytes()
            self.masses[step] = priority**self.exponent
            changed.update(self.holders[step])
        for key in changed:
            self._weigh(key)


class SumTree:
    def __init__(self, maxlen: int) -> None:
        self.tree, self.elements = Tree(maxlen, 2), []

    def append(self, element: Any) -> int:
        self.elements.append(element)
        return len(self.elements) - 1

    def update_prio(self, prio: float, idx: int, return_w: bool) -> None:
        self.tree.set(idx, (prio + 1e-7) ** 0.6)

    def sample(self, k: int) -> tuple[list[Any], list[int]]:
        width = self.tree.root.mass / k
        slots = [self.tree.find((i + random.random()) * width) for i in range(k)]
        return [self.elements[slot] for slot in slots], slots


class ReplayMemory:
    """As its description reads, on a full ring. Each screen lies in one piece in either order."""

    def __init__(self, args: Any, state_dtype: Any, *_: Any) -> None:
        self.args, size = args, args.max_replay_memory
        self.screens = np.zeros((size, args.screen_height, args.screen_width), state_dtype)
        self.actions, self.rewards = np.zeros(size, np.uint8), np.zeros(size, np.float32)
        self.terminals, self.count = np.zeros(size, bool), 0

    def add(self, action: int, reward: float, screen: np.ndarray, terminal: bool) -> None:
        slot, self.count = self.count, self.count + 1
        self.actions[slot], self.rewards[slot] = action, reward
        self.screens[slot], self.terminals[slot] = screen, terminal

    def get_state(self, index: int) -> np.ndarray:
        slots = range(index - self.args.screen_history + 1, index + 1)
        screens = [self.screens[slot % self.count] for slot in slots]
        return np.stack(screens, -1 if self.args.screen_order == "hws" else 0)

    def get_minibatch(self) -> tuple[np.ndarray, ...]:
        depth, slots = self.args.screen_history, []
        while len(slots) < self.args.train_batch_size:
            slot = random.randrange(depth, self.count)
            if not any(self.terminals[before] for before in range(slot - depth, slot)):
                slots.append(slot)
        pre, post = (np.array([self.get_state(slot - back) for slot in slots]) for back in (1, 0))
        return pre, self.actions[slots], self.rewards[slots], post, self.terminals[slots]


class SliceMemory(ReplayMemory):
    """Copies slices straight into the batch, as the original does."""

    def get_minibatch(self) -> tuple[np.ndarray, ...]:
        depth, slots = self.args.screen_history, []
        while len(slots) < self.args.train_batch_size:
            slot = random.randrange(depth, self.count)
            if not self.terminals[slot - depth : slot].any():
                slots.append(slot)
        is_history_last, plane = self.args.screen_order == "hws", self.screens.shape[1:]
        shape = (len(slots), *plane, depth) if is_history_last else (len(slots), depth, *plane)
        prestates, poststates = (np.empty(shape, self.screens.dtype) for _ in range(2))
        for i, slot in enumerate(slots):
            for states, stop in ((prestates, slot), (poststates, slot + 1)):
                if is_history_last:
                    for place in range(depth):
                        states[i, :, :, place] = self.screens[stop - depth + place]
                else:
                    states[i] = self.screens[stop - depth : stop]
        return (
            prestates,
            self.actions[slots],
            self.rewards[slots],
            poststates,
            self.terminals[slots],
        )
