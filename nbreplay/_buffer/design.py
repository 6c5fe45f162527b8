"""A buffer's checked arguments, and the arrays that they call for."""

import dataclasses
from typing import Any

import numpy as np

from nbreplay._buffer.arguments import Shape, chosen_streams, draws_in
from nbreplay._errors import EmptyBufferError
from nbreplay._schema import options
from nbreplay._schema.field import Field
from nbreplay._schema.nesting import Nest, Schema, inferred_fields
from nbreplay._selectors.base import ItemSpace, Selector
from nbreplay._storage.base import Storage, plans_in, records, zeros
from nbreplay._views.base import Stored, View
from nbreplay.kernels._engine import Core, suffices
from nbreplay.kernels._items import QUEUE, Items, counts_length
from nbreplay.kernels._memory import CACHE_LINE
from nbreplay.kernels._ring import COLUMN, GEOMETRY, Ring
from nbreplay.kernels._tree import MAX_CAPACITY
from nbreplay.kernels._view import COUNTERS

MAX_STREAMS = 2**20

_RESERVED = ("id", "weight", "stream", "priority", "timeout")
# Leaves share a row while it stays this short: then few cache lines hold a whole step.
_PACKED_ROW_BYTES = 1024


def _ring_plan(stored: list[Stored], streams: int, rows: int, packs_rows: bool) -> Ring:
    slots, packed_width, offsets = streams * rows, 0, {}
    own = [leaf for leaf, how in enumerate(stored) if how.shares is None]
    for leaf in sorted(own, key=lambda leaf: stored[leaf].width):
        if packs_rows and packed_width + stored[leaf].width <= _PACKED_ROW_BYTES:
            offsets[leaf] = packed_width
            packed_width += stored[leaf].width
    end = slots * packed_width
    columns: list[dict[str, int]] = []
    for leaf, (width, shares) in enumerate(stored):
        if shares is not None:
            columns.append(columns[shares])
        elif leaf in offsets:
            columns.append(dict(start=offsets[leaf], stride=packed_width, width=width))
        else:
            end += -end % CACHE_LINE
            columns.append(dict(start=end, stride=width, width=width))
            end += slots * width
    return Ring(
        geometry=records(GEOMETRY, dict(rows=rows, packed_width=packed_width)),
        columns=records(COLUMN, *columns),
        written=zeros(streams, np.int64),
        data=zeros(end, np.uint8),
    )


def _items_plan(space: ItemSpace) -> Items:
    return Items(
        queues=records(
            QUEUE, dict(rows=space.rows, max_extent=space.max_extent), repeat=space.streams
        ),
        order=zeros(space.slots, np.uint32),
        alive=zeros(space.slots, np.bool_),
        extents=zeros(space.slots if space.max_extent > 1 else 0, np.uint32),
        counts=zeros(counts_length(space.streams), np.int64),
    )


def _check_part(name: str, part: Any, kind: type, example: str) -> None:
    if not isinstance(part, kind):
        raise TypeError(f"{name}: expected a {name} such as nbreplay.{example}(), got {part!r}")


@dataclasses.dataclass(frozen=True)
class Design:
    """All that is fixed about a buffer before its fields are."""

    capacity: int
    streams: int | None
    view: View
    selector: Selector
    storage: Storage
    seed: Any

    def __post_init__(self) -> None:
        _check_part("view", self.view, View, "Steps")
        _check_part("selector", self.selector, Selector, "Uniform")
        _check_part("storage", self.storage, Storage, "Memory")
        if self.streams is not None:
            options.settle(self, streams=options.whole("streams", self.streams, 1, MAX_STREAMS))
        if not isinstance(self.seed, np.random.SeedSequence):
            entropy = None if self.seed is None else options.whole("seed", self.seed, 0)
            options.settle(self, seed=np.random.SeedSequence(entropy))
        options.settle(self, capacity=options.whole("capacity", self.capacity, 1))
        if self.rows < (least := self.view._min_rows()):
            raise ValueError(
                f"capacity: expected at least {least * self.stream_count}, so that each stream's "
                f"ring holds one item of {self.view} ({least} rows), got {self.capacity}"
            )

    @staticmethod
    def least_capacity(buffer_args: dict[str, Any]) -> int:
        """What is wrong with the arguments is left for a `Design` to refuse."""
        view, streams = buffer_args.get("view"), buffer_args.get("streams")
        rows = view._min_rows() if isinstance(view, View) else 1
        return rows * (1 if streams is None else options.whole("streams", streams, 1, MAX_STREAMS))

    @property
    def stream_count(self) -> int:
        return self.streams or 1

    @property
    def rows(self) -> int:
        """The length of each stream's ring."""
        return self.capacity // self.stream_count

    def schema(self, fields: dict[str, Nest]) -> Schema:
        for name in (*_RESERVED, *self.view._added_keys()):
            if name in fields:
                raise ValueError(f"{name}: this name is reserved, and cannot be a field's")
        return Schema(self.view._completed(fields))

    def inferred_schema(self, values: dict[str, Any], stream: Any, has_time_axis: bool) -> Schema:
        leading = len(chosen_streams(stream, self.streams)[1]) + has_time_axis
        return self.schema(self.view._typed_by_default(inferred_fields(values, leading)))

    def item_schema(self, schema: Schema) -> Schema:
        fields = self.view._item_fields(schema.fields)
        return Schema({**fields, "id": Field((), np.int64), "weight": Field((), np.float32)})

    def return_overrides(self, n_step: Any, gamma: Any) -> tuple[int, float]:
        """As kernels take them: 0 and NaN stand for the view's own."""
        if not (limit := self.view._step_limit()):
            name = "gamma" if n_step is None else "n_step"
            raise ValueError(f"{name}: {self.view} has no returns; expected None")
        return (
            0 if n_step is None else options.whole("n_step", n_step, 1, limit),
            np.nan if gamma is None else options.real("gamma", gamma, 1.0),
        )

    def shortage(self, shape: Shape, left: int | None, when: str) -> EmptyBufferError:
        if left is None:
            return EmptyBufferError(f"nothing to sample: the buffer holds no item {when}")
        return EmptyBufferError(
            f"nothing to sample {when}: a batch of shape {shape} needs more items than the {left} "
            f"that {self.selector} has to give"
        )

    def check_worth_waiting(self, shape: Shape) -> None:
        most = self.stream_count * self.view._most_items(self.rows)
        if not suffices(self.selector._best_supply(most), *draws_in(shape)):
            raise EmptyBufferError(
                f"batch_size: {self.selector} can never give shape {shape}, as a capacity of "
                f"{self.capacity} holds at most {most} items"
            )

    def check_room(self) -> None:
        """For the part that any fields would need."""
        self._checked_plan(None)

    def allocate(self, schema: Schema) -> Core:
        return self.storage._allocate(self._checked_plan(schema))

    def _checked_plan(self, schema: Schema | None) -> Core:
        streams, rows, view = self.stream_count, self.rows, self.view
        if self.capacity > 2**64:
            raise MemoryError("capacity: more than 2**64 rows cannot fit in memory")
        space = ItemSpace(streams, rows, view._delay(), view._max_extent())
        plan = Core(
            ring=_ring_plan(
                view._stored(schema) if schema else [], streams, rows, view._packs_rows()
            ),
            items=_items_plan(space),
            view_state=view._plan(schema, streams, rows, self.streams is not None)
            if schema
            else (),
            selector=self.selector._plan(space),
            rng=zeros(1, np.uint64, self.seed.generate_state(1, np.uint64)),
            counters=zeros(1, COUNTERS),
        )
        nbytes = sum(array.nbytes for array in plans_in(plan))
        self.storage._check_room(nbytes, f"a buffer of capacity {self.capacity:,}")
        if streams * rows > MAX_CAPACITY:
            raise ValueError(f"capacity: expected at most {MAX_CAPACITY:,}, got {self.capacity:,}")
        return plan
