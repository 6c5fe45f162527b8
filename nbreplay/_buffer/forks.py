"""Lets a forked child have every buffer whole: a fork waits for the calls of other threads."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from numba.core.compiler_lock import global_compiler_lock

from nbreplay._buffer import second_core  # noqa: F401 (its hook must run after this one)

_PATIENCE_SECONDS = 0.02

# By `id`. Unlike a weak set, these can be listed while another thread adds to them.
_locks: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_buffers: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_held: dict[int, contextlib.ExitStack] = {}  # By the thread that forks.


def new_lock(make: Callable[[], Any] = threading.RLock) -> Any:
    """A re-entrant lock that a fork waits for."""
    lock = make()
    _locks[id(lock)] = lock
    return lock


def watch(buffer: Any) -> None:
    """Has its `_after_fork` called on both sides, before the locks are let go."""
    _buffers[id(buffer)] = buffer


def _alive(kept: "weakref.WeakValueDictionary[int, Any]") -> list[Any]:
    return [value for ref in kept.valuerefs() if (value := ref()) is not None]


def _before() -> None:
    """All or none, as a thread may hold one lock and want another."""
    while threading.get_ident() not in _held:
        with contextlib.ExitStack() as held:
            for lock in _alive(_locks):
                if not lock.acquire(timeout=_PATIENCE_SECONDS):
                    break
                held.push(lock.__exit__)
            else:
                held.enter_context(global_compiler_lock)
                _held[threading.get_ident()] = held.pop_all()


def _after(is_child: bool) -> None:
    with _held.pop(threading.get_ident(), contextlib.ExitStack()):
        for buffer in _alive(_buffers):
            buffer._after_fork(is_child)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before, after_in_parent=lambda: _after(False), after_in_child=lambda: _after(True)
    )
