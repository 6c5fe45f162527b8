"""Measures everything, and rewrites the results in docs/benchmarks.md."""

from typing import Any

from asv_bench.page import DOCS, rewrite, setting, table
from asv_bench.peers import chart
from asv_bench.peers.measure import CONTROL_ROWS, measure_all
from asv_bench.peers.timing import Times, microseconds

_TURNS = 21
_PACKAGES = ("numpy", "numba", "cpprb", "tianshou", "torchrl", "flashbax", "stable-baselines3")


def _races(races: Times) -> str:
    rows = [["Work", "nbreplay, µs", "Others, µs", "Speed-up over the fastest", "Time over a copy"]]
    for work, times in races.items():
        ours = times["nbreplay"]
        others = sorted((seconds, name) for name, seconds in times.items() if name != "nbreplay")
        fastest = min(seconds for seconds, name in others if name != "copy")
        listed = ", ".join(f"{name} {microseconds(seconds)}" for seconds, name in others)
        over_copy = f"{ours / times['copy']:.2f}x" if "copy" in times else ""
        rows.append([work, microseconds(ours), listed, f"**{fastest / ours:.1f}x**", over_copy])
    return table(*rows)


def _growth(growth: Times) -> str:
    rows = [["Growth", f"{CONTROL_ROWS:,} rows, µs", f"{10 * CONTROL_ROWS:,} rows, µs", "Ratio"]]
    for work, times in growth.items():
        small, large = times["small"], times["large"]
        rows.append([work, microseconds(small), microseconds(large), f"{large / small:.1f}x"])
    return table(*rows)


def _footprint(memory: dict[str, float], start_up: dict[str, float]) -> str:
    sizes = f"{memory['nbytes'] / 1e6:,.0f} MB; {memory['resident'] / 1e6:,.0f} MB"
    return table(
        ["Memory and start-up, on the Atari workload", "Measured"],
        [f"`nbytes`, and the resident memory added, for {memory['rows']:,} rows", sizes],
        ["Bytes a row beyond the frame, action and reward", f"{memory['beyond_data']:.1f}"],
        [
            f"Resident growth over {memory['steps']:,} adds, samples and updates",
            f"{memory['grown'] / 1e3:,.0f} kB",
        ],
        ["From `import` to the first batch, with no compile cache", f"{start_up['cold']:.1f} s"],
        ["The same with a warm cache", f"{start_up['warm']:.2f} s"],
    )


def write(results: dict[str, Any]) -> str:
    chart.draw(results["races"], DOCS / "benchmarks.png")
    tables = [_races(results["races"]), _growth(results["growth"])]
    footprint = _footprint(results["memory"], results["start_up"])
    return rewrite("results", [setting(*_PACKAGES), *tables, footprint])


if __name__ == "__main__":
    print(write(measure_all(_TURNS)))
