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
# A virtual machine can read memory several times slower for a while after first touching it.
_WARM_UP_SECONDS = 20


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


def race(entries: dict[str, Entry], turns: int, warm_up: float = _WARM_UP_SECONDS) -> Times:
    """The median time of each contender at each piece of work that it enters."""
    works = dict.fromkeys(work for entry in entries.values() for work in entry)
    calls = {(w, name): entry[w] for w in works for name, entry in entries.items() if w in entry}
    counts = dict.fromkeys(calls, 1)

    def lap() -> dict[tuple[str, str], float]:
        return {key: _turn(call, counts[key]) for key, call in calls.items()}

    warm = time.perf_counter() + warm_up
    while time.perf_counter() < warm:
        counts = {key: 1 + int(_TURN_SECONDS / seconds) for key, seconds in lap().items()}
    laps = [lap() for _ in range(turns)]
    times: Times = {work: {} for work in works}
    for work, name in calls:
        times[work][name] = statistics.median(each[work, name] for each in laps)
    return times
