"""The drop-ins beside the baselines of `plain`."""

import functools
from typing import Any

from asv_bench.benchmarks import drop_ins
from asv_bench.peers import plain
from asv_bench.peers.timing import Entry
from nbreplay.compat import dqn, dreamer, sumtree


def _entry(rows: int, prioritized: Any, sum_tree: Any, memory: Any) -> Entry:
    tree = drop_ins.full_sum_tree(sum_tree, rows)
    memories = {order: drop_ins.full_memory(memory, rows // 10, order) for order in ("hws", "shw")}
    return {
        "Dreamer drop-in: 16 draws + `prioritize`": drop_ins.draw_and_prioritize(
            prioritized, rows // 10
        ),
        "`SumTree` drop-in: sample 256": lambda: tree.sample(256),
        "DQN drop-in: 32 states, history last": memories["hws"].get_minibatch,
        "DQN drop-in: 32 states, history first": memories["shw"].get_minibatch,
    }


def nbreplay(rows: int) -> Entry:
    return _entry(rows, dreamer.Prioritized, sumtree.SumTree, dqn.ReplayMemory)


def plain_python(rows: int) -> Entry:
    prioritized = functools.partial(plain.Prioritized, rows // 10)
    return _entry(rows, prioritized, plain.SumTree, plain.ReplayMemory)


CONTENDERS = {"nbreplay": nbreplay, "plain Python": plain_python}
