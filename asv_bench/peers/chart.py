"""The race as bars: a panel for each piece of work, each on a scale of its own from zero."""

import math
import textwrap
from pathlib import Path

from matplotlib.figure import Figure

from asv_bench.peers.timing import Times, microseconds

_COLUMNS, _TITLE_WIDTH = 3, 44
_OURS, _OTHERS = "#1f6fd0", "#b4b8be"


def draw(races: Times, path: Path) -> None:
    rows = math.ceil(len(races) / _COLUMNS)
    figure = Figure(figsize=(11, 1.6 * rows + 0.4), layout="constrained")
    figure.suptitle("Microseconds a call (shorter is faster)", fontweight="bold")
    most = max(map(len, races.values()))
    for number, (work, times) in enumerate(races.items(), 1):
        names = sorted(times, key=times.__getitem__)
        axes = figure.add_subplot(rows, _COLUMNS, number)
        colors = [_OURS if name == "nbreplay" else _OTHERS for name in names]
        bars = axes.barh(names, [times[name] for name in names], 0.7, color=colors)
        axes.bar_label(bars, [microseconds(times[name]) for name in names], padding=3, size=8)
        axes.set_title(textwrap.fill(work.replace("`", ""), _TITLE_WIDTH), size=9)
        axes.set(xlim=(0, 1.2 * max(times.values())), ylim=(most - 0.5, -0.5), xticks=[])
        axes.tick_params(length=0, labelsize=8)
        axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=110, metadata={"Software": None})
