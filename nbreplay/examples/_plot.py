"""The learning curve. It uses no pyplot, and so needs no display."""

import os
from pathlib import Path


def check_path(path: Path) -> None:
    """Raises `ValueError` now for a file that could not be written after training."""
    if path.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ValueError(f"expected a .png, .pdf or .svg file, got {path.name!r}")
    if not os.path.isdir(path.parent):
        raise ValueError(f"there is no folder {str(path.parent)!r}")
    if os.path.isdir(path) or not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise ValueError(f"cannot write to {str(path)!r}")


def save_curve(path: Path, scores: dict[int, float], goal: float) -> None:
    """Draws each score against the step at which it was measured."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(list(scores), list(scores.values()), marker=".", label="greedy policy")
    axes.axhline(goal, color="gray", linestyle="--", label="solved")
    axes.set(title="DQN on CartPole-v1", xlabel="environment steps", ylabel="mean return")
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.legend()
    figure.savefig(path)
