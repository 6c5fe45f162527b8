"""One actor process and one learner on one prioritized buffer, beside cpprb's."""

import functools
import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable
from typing import Any

import nbreplay as nr
from asv_bench import page
from asv_bench.benchmarks import workloads
from asv_bench.benchmarks.workloads import ALPHA, BETA
from asv_bench.peers.timing import Call

_ROWS, _BATCH, _TURNS, _TURN_SECONDS = 1_000_000, 256, 11, 0.3
_STEPS_A_CALL = (1, 100)

_FORK = multiprocessing.get_context("fork")

# The call that adds one step, the one that adds several, and the learner's.
Calls = tuple[Callable[..., object], Callable[..., object], Call]


def _nbreplay() -> Calls:
    steps = workloads.control_steps(_ROWS)
    buffer = nr.ReplayBuffer.from_steps(
        steps, selector=workloads.SELECTORS["prioritized"], storage=nr.Shared(), seed=0
    )
    buffer.update_priorities(buffer.ids(), workloads.priorities(_ROWS))
    return buffer.add, buffer.extend, workloads.sampler_and_updater(buffer, _BATCH)


def _cpprb() -> Calls:
    import cpprb

    steps, errors = workloads.control_steps(_ROWS), workloads.priority_batches(_BATCH)
    fields = {name: {"shape": a.shape[1:] or 1, "dtype": a.dtype} for name, a in steps.items()}
    buffer = cpprb.MPPrioritizedReplayBuffer(_ROWS, fields, alpha=ALPHA, ctx=_FORK)
    buffer.add(**steps, priorities=workloads.priorities(_ROWS))

    def learn() -> None:
        buffer.update_priorities(buffer.sample(_BATCH, BETA)["indexes"], next(errors))

    return buffer.add, buffer.add, learn


def _calls_a_second(call: Call, start: float) -> float:
    time.sleep(max(start - time.monotonic(), 0))
    count = 0
    while (elapsed := time.monotonic() - start) < _TURN_SECONDS:
        call()
        count += 1
    return count / elapsed


def _act(calls: Calls, learner: Any) -> None:
    add, extend, _ = calls
    singles = itertools.cycle(workloads.one_by_one(workloads.control_steps(1000)))
    while order := learner.recv():
        count, start = order
        several = functools.partial(extend, **workloads.control_steps(count))
        call = several if count > 1 else lambda: add(**next(singles))
        learner.send(count * _calls_a_second(call, start))


def table() -> str:
    contenders = []
    for make in (_nbreplay, _cpprb):
        calls, (actor, learner) = make(), _FORK.Pipe()
        _FORK.Process(target=_act, args=(calls, learner), daemon=True).start()
        contenders.append((actor, calls[2]))

    def turn(count: int, actor: Any, learn: Call) -> tuple[float, float]:
        actor.send((count, start := time.monotonic() + 0.02))
        batches = _calls_a_second(learn, start)
        return actor.recv(), batches

    rows = [["`Shared`: an actor and a learner, both flat out", "nbreplay", "cpprb", "Speed-up"]]
    for count in _STEPS_A_CALL:
        laps = [[turn(count, *own) for own in contenders] for _ in range(1 + _TURNS)][1:]
        works = f"Steps a second, {count} a call", "Batches a second meanwhile"
        for side, work in enumerate(works):
            ours, theirs = (statistics.median(lap[i][side] for lap in laps) for i in range(2))
            rows.append([work, f"{ours:,.0f}", f"{theirs:,.0f}", f"**{ours / theirs:.1f}x**"])
    for actor, _ in contenders:
        actor.send(None)
    return page.table(*rows)
