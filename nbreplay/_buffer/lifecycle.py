"""How a buffer is opened, measured, saved, copied and closed."""

import contextlib
import copy
import os
import threading
from collections.abc import Callable
from typing import Any, Self

from nbreplay._buffer import checkpoints
from nbreplay._buffer.design import Design
from nbreplay._buffer.engine import Engine
from nbreplay._checkpoint.progress import Progress
from nbreplay._schema.nesting import Schema
from nbreplay._storage.base import Storage
from nbreplay._storage.memory import Memory
from nbreplay._views.base import View

_MEMORY = Memory()
_COUNTED = ("inserts", "samples", "dropped_updates", "episodes", "breaks")
_OWN_ATTRIBUTES = {
    "_design",
    "_max_extent",
    "_arena",
    "_engine",
    "_lock",
    "_arrived",
    "_waiting",
    "_closed",
    "_last_counts",
}


class Lifecycle:
    """The part of `ReplayBuffer` that owns its storage and its lock."""

    def _start(
        self, design: Design, schema: Schema | None, fill: Callable[[Engine], None] | None = None
    ) -> None:
        self._design, self._max_extent = design, design.view._max_extent()
        self._arena, self._engine = design.storage._open(), None
        try:
            if schema is None:
                design.check_room(self._arena)
            else:
                self._engine = Engine(design, schema, self._arena)
                if fill is not None:
                    fill(self._engine)
        except BaseException:
            self._arena.close()
            raise
        # Re-entrant, so that a signal handler can read the buffer that it interrupts.
        self._lock = threading.RLock()
        self._arrived = threading.Condition(self._lock)
        self._waiting = 0
        self._closed = False
        self._last_counts = dict.fromkeys(_COUNTED, 0)

    def stats(self) -> dict[str, int]:
        """Counts since the buffer was made, and its `bytes`."""
        with self._lock:
            if self._engine is not None:
                counters = self._engine.core.counters[0]
                self._last_counts = {name: int(counters[name]) for name in _COUNTED}
            return {**self._last_counts, "bytes": self.nbytes}

    @property
    def nbytes(self) -> int:
        """Its size when full, but with compressed fields as they are now; 0 without fields."""
        engine = self._engine
        return 0 if engine is None else engine.nbytes

    def _known(self) -> Engine:
        if (engine := self._engine_if_known()) is None:
            raise ValueError("fields: not known yet; declare them, or add a step first")
        return engine

    def _engine_if_known(self) -> Engine | None:
        engine = self._engine
        self._check_open()
        return engine

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("the buffer is closed")

    def close(self) -> None:
        """Lets the memory go, and wakes every waiting call. Batches stay valid."""
        with self._lock:
            self.stats()
            self._closed, self._engine = True, None
            self._arena.close()
            self._arrived.notify_all()

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def save(self, path: str | os.PathLike[str], *, progress: Progress = None) -> None:
        """Writes a checkpoint folder, atomically. Saving there again writes only what changed.

        Args:
            progress: `True` for a bar, or a function of the bytes done and their total.
        """
        with self._lock:
            self._arena.check_owner()
            checkpoints.save(self._design, self._engine_if_known(), path, progress)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        storage: Storage = _MEMORY,
        view: View | None = None,
        progress: Progress = None,
    ) -> Self:
        """The buffer that was saved at `path`, which goes on exactly as that one would have.

        Args:
            view: The saved view again, if it has callables, which a checkpoint does not hold.
            progress: As in `save`.
        """
        buffer = object.__new__(cls)
        checkpoints.load(buffer._start, path, storage, view, progress)
        return buffer

    def _attributes(self) -> dict[str, Any]:
        """Those that a subclass or a user has added."""
        return {name: value for name, value in vars(self).items() if name not in _OWN_ATTRIBUTES}

    def _twin(self) -> Self:
        """An independent buffer in `Memory()`, which goes on exactly as this one would."""
        twin = object.__new__(type(self))
        with self._lock:
            checkpoints.copy(self._design, self._engine_if_known(), twin._start)
        return twin

    def __copy__(self) -> Self:
        vars(twin := self._twin()).update(self._attributes())
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = self._twin()
        for name, value in self._attributes().items():
            with contextlib.suppress(
                TypeError
            ):  # What cannot be copied, such as a lock, is left out.
                vars(twin)[name] = copy.deepcopy(value, memo)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            state = checkpoints.pickled(self._design, self._engine_if_known())
        return {**state, "attributes": self._attributes()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        checkpoints.unpickle(self._start, state)
        vars(self).update(state["attributes"])
