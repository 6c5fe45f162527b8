"""Hands a `Shared` buffer to other processes, where a pickle would give them a copy."""

import functools
import os
import sys
import weakref
from typing import Any

from numba.core.compiler_lock import global_compiler_lock

from nbreplay._buffer.shared_engine import SharedEngine

_engines: "weakref.WeakSet[SharedEngine]" = weakref.WeakSet()


def is_starting_a_child() -> bool:
    """Also where another pickler, such as cloudpickle, works inside that of `multiprocessing`."""
    context = sys.modules.get("multiprocessing.context")
    return context is not None and context.get_spawning_popen() is not None


def _reduced(buffer: Any) -> Any:
    handle = buffer._handle()
    return buffer.__reduce_ex__(2) if handle is None else (object.__new__, (type(buffer),), handle)


def register(buffer: Any, engine: SharedEngine) -> None:
    from multiprocessing.reduction import ForkingPickler

    ForkingPickler.register(type(buffer), _reduced)  # For queues, pipes and pools.
    _engines.add(engine)
    _watch_forks()


@functools.cache
def _watch_forks() -> None:
    """A child forked while another thread compiles would wait for ever, holding the shared lock."""
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=_after_fork,
    )


def _after_fork() -> None:
    global_compiler_lock.release()
    for engine in _engines:
        engine.after_fork()
