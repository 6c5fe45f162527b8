"""The drop-ins, and the workloads that the race also gives to their plain-Python baselines."""

import itertools
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from . import workloads

ITEM_STEPS, DRAWS = 64, 16


def draw_and_prioritize(make: Callable[..., Any], items: int) -> Callable[[], None]:
    """As DreamerV3 does: an item starts at every step, and drawn steps get new priorities."""
    selector = make(exponent=0.8, maxfrac=0.5)
    ids = np.random.default_rng(0).integers(0, 256, (items + ITEM_STEPS - 1, 20), np.uint8)
    for key in range(items):
        selector[key] = ids[key : key + ITEM_STEPS]
    selector.prioritize(ids, workloads.priorities(len(ids)))
    errors = workloads.priority_batches(DRAWS * ITEM_STEPS)

    def learn() -> None:
        keys = [selector() for _ in range(DRAWS)]
        steps = np.concatenate([ids[key : key + ITEM_STEPS] for key in keys])
        selector.prioritize(steps, next(errors))

    return learn


def full_sum_tree(make: Callable[..., Any], size: int) -> Any:
    tree = make(size)
    for number, priority in enumerate(workloads.priorities(size).tolist()):
        tree.update_prio(priority, tree.append((number,)), return_w=False)
    return tree


def full_memory(make: Callable[..., Any], size: int, order: str) -> Any:
    height, width = workloads.FRAME
    args = types.SimpleNamespace(
        max_replay_memory=size,
        train_batch_size=32,
        screen_history=workloads.STACK,
        screen_height=height,
        screen_width=width,
        screen_order=order,
        use_color_input=False,
        minibatch_random=True,
    )
    memory = make(args, np.uint8, False, 1)
    steps = itertools.cycle(workloads.one_by_one(workloads.atari_episode()))
    for step in itertools.islice(steps, size):
        memory.add(step["action"], step["reward"], step["next_obs"], step["terminated"])
    return memory


class Dreamer:
    def setup(self) -> None:
        from nbreplay.compat.dreamer import Prioritized

        self.learn = draw_and_prioritize(Prioritized, 20_000)
        self.learn()

    def time_draw_and_prioritize(self) -> None:
        self.learn()


class ObjectList:
    def setup(self) -> None:
        from nbreplay.compat.sumtree import SumTree

        self.tree = full_sum_tree(SumTree, 100_000)
        self.time_sample()

    def time_sample(self) -> None:
        self.tree.sample(256)


class FrameMemory:
    params = (["hws", "shw"],)
    param_names = ("order",)

    def setup(self, order: str) -> None:
        from nbreplay.compat.dqn import ReplayMemory

        self.memory = full_memory(ReplayMemory, 20_000, order)
        self.time_get_minibatch(order)

    def time_get_minibatch(self, order: str) -> None:
        self.memory.get_minibatch()
