"""Times contenders in turns, so that a noisy spell falls on all of them."""

import statistics
import time
from collections.abc import Callable

Call = Callable[[], object]
# For each piece of work, a call that does it once.
Entry = dict[str, Call]
# For each piece of work and each contender, the seconds that one call takes.
Times = dict[str, dict[str, float]]

_TURN_SECONDS = 0.04


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.{1 if seconds < 1e-4 else 0}f}"


def _turn(call: Call, count: int) -> float:
    result = call()  # The first call pays for the cache that the last contender left.
    start = time.perf_counter()
    for _ in range(count):
        result = call()  # A learner holds the last batch while it asks for the next.
    elapsed = time.perf_counter() - start
    del result
    return elapsed / count


def race(entries: dict[str, Entry], turns: int) -> Times:
    """The median time of each contender at each piece of work that it enters."""
    times: Times = {}
    for work in dict.fromkeys(work for entry in entries.values() for work in entry):
        calls = {name: entry[work] for name, entry in entries.items() if work in entry}
        counts = {name: 1 + int(_TURN_SECONDS / _turn(call, 3)) for name, call in calls.items()}
        laps = [{name: _turn(calls[name], counts[name]) for name in calls} for _ in range(turns)]
        times[work] = {name: statistics.median(lap[name] for lap in laps) for name in calls}
    return times
