"""The public functions on `ReplayBuffer.state`."""

from typing import Any

import numpy as np

from nbreplay.kernels import _engine
from nbreplay.kernels._arguments import optional_real, real_numbers, shape_of, whole_number
from nbreplay.kernels._cast import (
    SPILL,
    cast_step,
    refuse_count,
    refuse_dtype,
    refuse_shape,
    same_bits,
)
from nbreplay.kernels._describe import all_contiguous, describe, keep_alive
from nbreplay.kernels._engine import Incoming, Outgoing
from nbreplay.kernels._forms import (
    AXES,
    CODE,
    ITEMSIZE,
    Forms,
    State,
    form_at,
    shape_in,
    starts_with,
)
from nbreplay.kernels._items import item_count
from nbreplay.kernels._jit import helper, kernel, public, refusal
from nbreplay.kernels._memory import stack_array
from nbreplay.kernels._refusals import RefusedValueError, refuse_empty, refuse_too_few
from nbreplay.kernels._state_arguments import checked_batch, checked_state, item_ids


@refusal
def _refuse_stream(stream: int, streams: int) -> None:
    raise RefusedValueError("stream: expected 0 to {}, got {}", streams - 1, stream)


@helper
def _check_stream(state: State, stream: int) -> None:
    if not 0 <= stream < len(state.core.ring.written):
        _refuse_stream(stream, len(state.core.ring.written))


@refusal
def _refuse_batch_shape(
    item: Forms, leaf: int, batch: np.ndarray, expected: np.ndarray, got: np.ndarray
) -> None:
    whole = np.empty(len(batch) + len(expected), np.int64)
    for axis in range(len(whole)):
        whole[axis] = batch[axis] if axis < len(batch) else expected[axis - len(batch)]
    refuse_shape("out: ", item.texts, leaf, whole, got)


@helper
def _check_batch(item: Forms, spans: np.ndarray, forms: np.ndarray) -> int:
    """Checks that these arrays hold a batch of the weights' shape, and returns its last axis."""
    if len(spans) != item.sizes[0].leaves:
        refuse_count("out", item.sizes[0].leaves, len(spans))
    last = 0
    for _ in range(len(spans) - 1):
        last += len(form_at(forms, last))
    batch, given_at, wanted_at = shape_in(form_at(forms, last)), 0, 0
    for leaf in range(len(spans)):
        given, wanted = form_at(forms, given_at), form_at(item.numbers, wanted_at)
        if not same_bits(given[CODE], wanted[CODE]) or given[ITEMSIZE] != wanted[ITEMSIZE]:
            refuse_dtype("out: ", item.texts, leaf, given[CODE])
        shape, expected = shape_in(given), shape_in(wanted)
        if not (
            given[AXES] == len(batch) + wanted[AXES]
            and starts_with(shape, 0, batch)
            and starts_with(shape, len(batch), expected)
        ):
            _refuse_batch_shape(item, leaf, batch, expected, shape)
        given_at, wanted_at = given_at + len(given), wanted_at + len(wanted)
    return batch[len(batch) - 1] if len(batch) else 1


@kernel
def _add(
    state: State,
    stream: int,
    spans: np.ndarray,
    forms: np.ndarray,
    has_priority: bool,
    priority: float,
    room: np.ndarray,
) -> None:
    _check_stream(state, stream)
    if len(spans) != len(state.core.ring.columns):
        refuse_count("values", len(state.core.ring.columns), len(spans))
    cast_step(state.step, spans, forms, room)
    streams, priorities = stack_array(1, np.int64), stack_array(1, np.float64)
    streams[0], priorities[0] = stream, priority
    step = Incoming(spans, streams, priorities, stack_array(1, np.uint8))
    _engine.add_steps(state.core, step, has_priority)


@kernel
def _end_episode(state: State, stream: int) -> None:
    _check_stream(state, stream)
    _engine.end_episode(state.core, stream, True)


@refusal
def _refuse_beta(beta: float) -> None:
    raise RefusedValueError("beta: expected a number of at least 0, got {}", beta)


@helper
def _check_room(item: Forms, spans: np.ndarray, forms: np.ndarray, count: int) -> int:
    batch_size = _check_batch(item, spans, forms)
    if count == 0:
        raise ValueError("out: expected room for at least one item, got empty arrays")
    return batch_size


@kernel
def _sample(state: State, batch: Outgoing, forms: np.ndarray, has_beta: bool, beta: float) -> bool:
    if has_beta and not 0.0 <= beta < np.inf:
        _refuse_beta(beta)
    batch_size = _check_room(state.item, batch.targets, forms, len(batch.slots))
    if not _engine.draw(state.core, batch, batch_size, beta):
        return False
    _engine.gather(state.core, batch, 0, len(batch.slots), 0, np.nan)
    return True


@kernel
def _can_sample(state: State, spans: np.ndarray, forms: np.ndarray, count: int) -> bool:
    return _engine.can_draw(state.core, count, _check_room(state.item, spans, forms, count))


@refusal
def _refuse_id_count(expected: int, got: int) -> None:
    raise RefusedValueError("ids: expected {}, as many as out holds, got {}", expected, got)


@kernel
def _get(state: State, ids: np.ndarray, batch: Outgoing, forms: np.ndarray) -> None:
    _check_batch(state.item, batch.targets, forms)
    if len(ids) != len(batch.slots):
        _refuse_id_count(len(batch.slots), len(ids))
    _engine.choose(state.core, ids, batch)
    _engine.gather(state.core, batch, 0, len(batch.slots), 0, np.nan)


@kernel
def _update_priorities(state: State, ids: np.ndarray, priorities: np.ndarray) -> int:
    return _engine.update_priorities(state.core, ids, priorities)


@public
def add(state: Any, stream: int, values: tuple[Any, ...], priority: float | None = None) -> None:
    """Stores one step of one stream. `values` holds the leaves, in the order of `fields`."""
    state = checked_state(state)
    has_priority, number = optional_real(priority, "priority")
    leaves = all_contiguous(values)
    spans, forms = describe(leaves)
    room = np.empty(state.step.sizes[0].total_bytes + SPILL, np.uint8)
    _add(state, whole_number(stream, "stream"), spans, forms, has_priority, number, room)
    keep_alive(leaves)


@public
def end_episode(state: Any, stream: int) -> None:
    """Ends the stream's open episode as truncated."""
    state = checked_state(state)
    _end_episode(state, whole_number(stream, "stream"))


@public
def sample(state: Any, out: Any, beta: float | None = None) -> None:
    """Fills `out`, from `make_batch`, with the items that `ReplayBuffer.sample` would give."""
    state = checked_state(state)
    arrays = checked_batch(out)
    has_beta, number = optional_real(beta, "beta")
    if item_count(state.core.items) <= 0:  # Callers may poll, and an error leaks what is allocated.
        refuse_empty()
    targets, forms = describe(arrays)
    slots, weights = np.empty(arrays[-1].size, np.int64), np.empty(arrays[-1].size)
    drawn = _sample(state, Outgoing(targets, slots, weights), forms, has_beta, number)
    keep_alive(arrays)
    if not drawn:
        refuse_too_few()


@public
def can_sample(state: Any, out: Any) -> bool:
    """Whether `sample` would fill `out` now, and not raise `EmptyBufferError`."""
    state = checked_state(state)
    arrays = checked_batch(out)
    spans, forms = describe(arrays)
    return _can_sample(state, spans, forms, arrays[-1].size)


@public
def get(state: Any, ids: Any, out: Any) -> None:
    """Fills `out` with these items, with weights of one. A dead id raises `KeyError`."""
    state = checked_state(state)
    arrays = checked_batch(out)
    targets, forms = describe(arrays)
    slots, weights = np.empty(arrays[-1].size, np.int64), np.empty(arrays[-1].size)
    _get(state, item_ids(state, ids), Outgoing(targets, slots, weights), forms)
    keep_alive(arrays)


@public
def update_priorities(state: Any, ids: Any, priorities: Any) -> int:
    """Sets the priorities of the live items among `ids`, and returns how many entries did."""
    state = checked_state(state)
    flat_ids, values = item_ids(state, ids), real_numbers(priorities, "priorities")
    shape, given = shape_of(ids), shape_of(priorities)
    if given != shape and given != shape + (1,):  # noqa: RUF005
        max_extent = int(state.core.items.queues[0].max_extent)
        by_row = shape + (max_extent,)  # noqa: RUF005
        if max_extent == 0:
            raise RefusedValueError("priorities: expected shape {}, got {}", shape, given)
        if given != by_row and given != by_row + (1,):  # noqa: RUF005
            raise RefusedValueError(
                "priorities: expected shape {} or {}, got {}", shape, by_row, given
            )
    return _update_priorities(state, flat_ids, values)


@public
def size(state: Any) -> int:
    """The number of items."""
    state = checked_state(state)
    return int(item_count(state.core.items))
