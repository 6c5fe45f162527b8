"""A buffer whose fields are known: its arrays, and the kernels bound to them. It takes no lock."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from nbreplay._buffer.arguments import Shape, chosen_streams
from nbreplay._buffer.batches import Batch, BatchPool, Keys
from nbreplay._buffer.design import Design
from nbreplay._buffer.intake import Arrivals, Stage, conformed, spans_of
from nbreplay._schema.casting import as_array
from nbreplay._schema.field import field_bytes
from nbreplay._schema.nesting import Schema
from nbreplay.kernels import _entries
from nbreplay.kernels._forms import Forms, State, forms_of
from nbreplay.kernels._pinned import Pinned, arrays_in, bind

_STAGED_BYTES = 128 << 10  # A larger step is read where it lies.
_NOGIL_BYTES = 4 << 20  # A smaller batch is built sooner than the GIL may come back.


@functools.cache
def _entry_points(kind: tuple[type, type]) -> SimpleNamespace:
    """The kernels of `_entries` for one kind of buffer, each compiled at its first call."""
    points = SimpleNamespace()

    def first_call(name: str, *arguments: Any) -> Any:
        entry: Callable[..., Any] = bind(getattr(_entries, name), *arguments)
        setattr(points, name, entry)
        return entry(*arguments)

    for name in vars(_entries):
        if not name.startswith("_"):
            setattr(points, name, functools.partial(first_call, name))
    return points


def _forms(schema: Schema) -> Forms:
    return forms_of([(leaf.label, leaf.field.shape, leaf.field.dtype) for leaf in schema.leaves])


class Engine:
    def __init__(self, design: Design, schema: Schema) -> None:
        self.schema, self.items = schema, design.item_schema(schema)
        self.core = design.allocate(schema)
        self.state = State(self.core, _forms(self.schema), _forms(self.items))
        self.written = self.core.ring.written
        self.nbytes = sum(array.nbytes for array in arrays_in(self.core))
        self._design = design
        self._pool = BatchPool(self.items)
        self._pinned = Pinned(self.core)
        kind: Any = type(self.core.view_state), type(self.core.selector)
        self._run = _entry_points(kind)
        self._counts = memoryview(self.core.items.counts)  # type: ignore[arg-type]
        self._stream_count = design.stream_count
        self._all_streams, self._one_stream = self._stage(None), self._stage(0)

    def _stage(self, stream: int | None) -> Stage | None:
        streams, leading = chosen_streams(stream, self._design.streams)
        nbytes = len(streams) * sum(field_bytes(leaf.field) for leaf in self.schema.leaves)
        return Stage(self.schema, leading, streams) if nbytes <= _STAGED_BYTES else None

    def size(self) -> int:
        return self._counts[-1]

    def add(self, values: Any, stream: Any, priority: Any) -> int:
        """Returns the notices that the user should be warned of, as `store` does."""
        stage = None
        if stream is None:
            stage = self._all_streams
        elif type(stream) is int and 0 <= stream < self._stream_count and self._one_stream:
            stage = self._one_stream
            stage.streams[0] = stream
        if stage is None:
            return self.store(self.arrivals(values, stream, priority, has_time_axis=False))
        stage.fill(values, priority)
        return self._run.add(self._pinned, stage.pinned, priority is not None)

    def arrivals(self, values: Any, stream: Any, priority: Any, has_time_axis: bool) -> Arrivals:
        streams, leading = chosen_streams(stream, self._design.streams)
        given, leaves = self.schema.flatten(values), self.schema.leaves
        if has_time_axis:
            shape = as_array(given[0], leaves[0].label).shape
            if not shape:
                raise ValueError(f"{leaves[0].label}: expected a time axis in front, got shape ()")
            leading = (shape[0], *leading)
        arrays = [
            conformed(leaf, value, leading) for leaf, value in zip(leaves, given, strict=True)
        ]
        return Arrivals(arrays, leading, streams, priority)

    def store(self, steps: Arrivals) -> int:
        return self._run.add(self._pinned, steps.pinned, steps.has_priorities)

    def rows_for(self, steps: Arrivals) -> int:
        """The most rows that these steps would take in any one stream."""
        return self._run.count_rows(self._pinned, steps.pinned)

    def end_episodes(self, streams: np.ndarray) -> None:
        self._run.end_episodes(self._pinned, streams)

    def clear(self) -> None:
        self._run.clear(self._pinned)

    def sample(self, shape: Shape, beta: float, n_step: int, gamma: float, out: Any) -> Any:
        batch: Batch
        if out is None:
            batch = self._pool.take(shape)
            out = batch.hand_out()
        else:
            batch = self._pool.for_out(shape)
            _kept_alive = batch.aim_at(out)
        run = self._run
        run.draw(self._pinned, batch.pinned, batch.row_length, beta)
        gather = run.gather if batch.nbytes < _NOGIL_BYTES else run.gather_without_gil
        gather(self._pinned, batch.pinned, 0, batch.count, n_step, gamma)
        return out

    def get(self, ids: np.ndarray, shape: Shape, keys: Keys) -> dict[str, Any]:
        batch, run = self._pool.take(shape, keys), self._run
        out = batch.hand_out()
        run.choose(self._pinned, ids, batch.pinned)
        gather = run.gather if batch.nbytes < _NOGIL_BYTES else run.gather_without_gil
        gather(self._pinned, batch.pinned, 0, batch.count, 0, np.nan)
        return out

    def ids(self) -> np.ndarray:
        ids = np.zeros(self.size(), np.int64)
        self._run.list_ids(self._pinned, ids)
        ids.sort(kind="stable")  # It merges the streams' ascending runs.
        return ids

    def probabilities(self, ids: np.ndarray) -> np.ndarray:
        chances = np.empty(len(ids))
        self._run.probabilities(self._pinned, ids, np.empty(len(ids), np.int64), chances)
        return chances

    def update_priorities(self, ids: np.ndarray, priorities: np.ndarray) -> int:
        return self._run.update_priorities(self._pinned, ids, priorities)

    def reset_max_priority(self) -> None:
        self._run.reset_max_priority(self._pinned)

    def update(self, ids: np.ndarray, shape: Shape, values: dict[str, Any]) -> int:
        allowed = self._design.view._updatable(self.schema.fields)
        for name in values:
            if name not in allowed:
                fault = "cannot be updated" if name in self.items.fields else "unknown field"
                raise ValueError(f"{name}: {fault}. Expected some of {allowed}")
        named = Schema({name: self.schema.fields[name] for name in values})
        arrays = {
            leaf.path: conformed(leaf, value, shape)
            for leaf, value in zip(named.leaves, named.flatten(values), strict=True)
        }
        sources = spans_of([arrays.get(leaf.path) for leaf in self.schema.leaves])
        return self._run.update_leaves(self._pinned, ids, sources, np.empty(len(ids), np.int64))
