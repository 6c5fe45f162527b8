"""The drop-ins beside the baselines of `plain`."""

import functools
import math
from typing import Any

from asv_bench.benchmarks import drop_ins
from asv_bench.benchmarks.workloads import FRAME, STACK
from asv_bench.peers import plain, shared
from asv_bench.peers.timing import Entry
from nbreplay.compat import dqn, dreamer, sumtree

MINIBATCHES = {
    "DQN drop-in: 32 states, history last": "hws",
    "DQN drop-in: 32 states, history first": "shw",
}


def _minibatches(rows: int, memory: Any) -> Entry:
    return {
        work: drop_ins.full_memory(memory, rows // 10, order).get_minibatch
        for work, order in MINIBATCHES.items()
    }


def _entry(rows: int, prioritized: Any, sum_tree: Any, memory: Any) -> Entry:
    learn = drop_ins.draw_and_prioritize(prioritized, rows // 10)
    tree = drop_ins.full_sum_tree(sum_tree, rows)
    return {
        "Dreamer drop-in: 16 draws + `prioritize`": learn,
        "`SumTree` drop-in: sample 256": lambda: tree.sample(256),
        **_minibatches(rows, memory),
    }


def nbreplay(rows: int) -> Entry:
    return _entry(rows, dreamer.Prioritized, sumtree.SumTree, dqn.ReplayMemory)


def plain_python(rows: int) -> Entry:
    prioritized = functools.partial(plain.Prioritized, rows // 10)
    return _entry(rows, prioritized, plain.SumTree, plain.ReplayMemory)


def slice_loop(rows: int) -> Entry:
    return _minibatches(rows, plain.SliceMemory)


def copy(rows: int) -> Entry:
    frame = math.prod(FRAME)
    return shared.copies(rows // 10 * frame, dict.fromkeys(MINIBATCHES, 2 * STACK * 32 * frame))


CONTENDERS = {
    "nbreplay": nbreplay,
    "plain Python": plain_python,
    "slice loop": slice_loop,
    "copy": copy,
}
