"""Turns the manifest of an earlier format version into today's. Sections need no change."""

from typing import Any

from nbreplay._checkpoint.manifest import member, whole
from nbreplay.kernels._view import COUNTERS, STATS


def upgraded(said: dict[str, Any]) -> dict[str, Any]:
    """Each option that version 1 lacks gets the value with which its buffer goes on as it did."""
    if said["format_version"] > 1:
        return said
    view, selector, counters = (member(said, key, dict) for key in ("view", "selector", "counters"))
    if view.get("compute_terminated") is False:
        view = view | {"compute_terminated": "stored"}
    if selector.get("kind") in ("Fifo", "Epochs"):
        selector = selector | {"overwrite": True}
    added = {name: 0 for name in COUNTERS.names or () if name not in STATS}
    added["is_trusted"] = int(whole(counters, "inserts") > 0)
    return said | {"view": view, "selector": selector, "counters": counters | added}
