"""What a buffer asks of a view's description."""

import abc
from typing import Any, NamedTuple

import numpy as np

from nbreplay._schema.field import Field
from nbreplay._schema.nesting import Nest, Schema, map_fields


class Stored(NamedTuple):
    """How a row holds one leaf of a step."""

    width: int  # In bytes.
    shares: int | None = None  # An earlier leaf, whose bytes these are.


class View(abc.ABC):
    @abc.abstractmethod
    def _min_rows(self) -> int:
        """The shortest ring that holds an item."""

    @abc.abstractmethod
    def _delay(self) -> int:
        """An item comes to exist before this many rows have followed its own."""

    @abc.abstractmethod
    def _stored(self, schema: Schema) -> list[Stored]:
        """One for each leaf."""

    @abc.abstractmethod
    def _plan(self, schema: Schema, streams: int, rows: int, has_stream_axis: bool) -> Any:
        """A named tuple of array plans, for which `kernels._view` is implemented."""

    def _added_keys(self) -> tuple[str, ...]:
        """The keys of a batch that are not fields, besides id and weight."""
        return ()

    def _typed_by_default(self, inferred: dict[str, Nest]) -> dict[str, Nest]:
        """Inferred fields, with the dtypes that a first value must not decide."""
        if "reward" not in inferred:
            return inferred
        reward = map_fields(lambda field: Field(field.shape, np.float32), inferred["reward"])
        return {**inferred, "reward": reward}

    def _completed(self, fields: dict[str, Nest]) -> dict[str, Nest]:
        """All the fields of a step, in order. Refuses fields that the view cannot serve."""
        return fields

    def _item_fields(self, fields: dict[str, Nest]) -> dict[str, Nest]:
        """What a batch holds for one item: the fields in order, then the added keys."""
        return fields

    def _updatable(self, fields: dict[str, Nest]) -> list[str]:
        return list(fields)

    def _step_limit(self) -> int:
        """The largest `n_step` that a call may ask for, or 0 if items have no returns."""
        return 0
