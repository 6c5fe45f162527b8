"""The CPU's views, chosen as a kernel runs. They keep the books; later phases move the bytes."""

from typing import Any

import numpy as np

from nbreplay._cuda.backend import atomic_add
from nbreplay._cuda.kernels.state import AnyView
from nbreplay._cuda.porting import replaces
from nbreplay.kernels import _view
from nbreplay.kernels._items import Items, recount
from nbreplay.kernels._jit import implements
from nbreplay.kernels._ring import Ring, write_leaves
from nbreplay.kernels._steps import StepsState
from nbreplay.kernels._transitions_write import write_frames


@replaces(write_leaves, write_frames)
def _leave_for_later(*_: Any) -> None:
    """One thread keeps a stream's books, and would be slow to copy."""


@replaces(recount)
def _recount(items: Items, stream: int, change: int) -> None:
    items.queues[stream].count += change
    node = stream + 1
    while node < len(items.counts):
        atomic_add(items.counts, node, change)
        node += node & -node


def has_transitions(view: AnyView) -> bool:
    return len(view.transitions.settings) > 0


def has_sequences(view: AnyView) -> bool:
    return len(view.sequences.settings) > 0


@implements(_view.write_step, AnyView)
def _write_step(
    view: AnyView, ring: Ring, counters: Any, stream: int, sources: np.ndarray, step: int, how: int
) -> int:
    if has_transitions(view):
        return _view.write_step(view.transitions, ring, counters, stream, sources, step, how)
    if has_sequences(view):
        return _view.write_step(view.sequences, ring, counters, stream, sources, step, how)
    return _view.write_step(StepsState(), ring, counters, stream, sources, step, how)


@implements(_view.close_episode, AnyView)
def _close_episode(
    view: AnyView, ring: Ring, counters: Any, stream: int, as_truncated: bool
) -> None:
    if has_transitions(view):
        _view.close_episode(view.transitions, ring, counters, stream, as_truncated)
    elif has_sequences(view):
        _view.close_episode(view.sequences, ring, counters, stream, as_truncated)


@implements(_view.forget_episode, AnyView)
def _forget_episode(view: AnyView, stream: int) -> None:
    if has_transitions(view):
        _view.forget_episode(view.transitions, stream)
    elif has_sequences(view):
        _view.forget_episode(view.sequences, stream)


@implements(_view.item_rows, AnyView)
def _item_rows(view: AnyView, ring: Ring, stream: int) -> tuple[int, int]:
    if has_transitions(view):
        return _view.item_rows(view.transitions, ring, stream)
    if has_sequences(view):
        return _view.item_rows(view.sequences, ring, stream)
    return _view.item_rows(StepsState(), ring, stream)


@implements(_view.item_extent, AnyView)
def _item_extent(view: AnyView, ring: Ring, stream: int, row: int, slot: int) -> int:
    if has_transitions(view):
        return _view.item_extent(view.transitions, ring, stream, row, slot)
    if has_sequences(view):
        return _view.item_extent(view.sequences, ring, stream, row, slot)
    return _view.item_extent(StepsState(), ring, stream, row, slot)


@implements(_view.item_steps, AnyView)
def _item_steps(view: AnyView, ring: Ring, items: Items, slot: int) -> int:
    if has_transitions(view):
        return _view.item_steps(view.transitions, ring, items, slot)
    if has_sequences(view):
        return _view.item_steps(view.sequences, ring, items, slot)
    return _view.item_steps(StepsState(), ring, items, slot)
