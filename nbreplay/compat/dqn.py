"""A drop-in for the classic DQN frame memory."""

import math
import operator
import reprlib
import types
from typing import Any

import numpy as np

from nbreplay import kernels
from nbreplay._buffer.batches import BatchPool
from nbreplay._buffer.intake import Stage
from nbreplay._errors import EmptyBufferError
from nbreplay._schema import options
from nbreplay._schema.casting import conform
from nbreplay._schema.field import Field, field_bytes
from nbreplay._schema.nesting import Schema
from nbreplay._storage.memory import Memory, check_memory
from nbreplay.compat import _pickles
from nbreplay.compat._masses import leaves_of, seeded, tree_of
from nbreplay.kernels._frames import MAX_FRAME_STACK
from nbreplay.kernels._leaves import gather_stack_pairs, set_leaf
from nbreplay.kernels._tree import MAX_CAPACITY

__all__ = ["ReplayMemory"]

Minibatch = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]

_LARGEST_SIZES = {
    "max_replay_memory": MAX_CAPACITY,
    "train_batch_size": 2**32,
    "screen_history": MAX_FRAME_STACK,
    "screen_height": 2**32,
    "screen_width": 2**32,
}
_CHOICES = ("screen_order", "use_color_input", "minibatch_random")
_COLOURS = 3
_TREE_BYTES_A_SLOT = 10


def _settings(args: Any) -> dict[str, Any]:
    if missing := [name for name in (*_LARGEST_SIZES, *_CHOICES) if not hasattr(args, name)]:
        raise TypeError(f"args: expected the attributes {missing}, got {reprlib.repr(args)}")
    sizes = {
        name: options.whole(f"args.{name}", getattr(args, name), 1, largest)
        for name, largest in _LARGEST_SIZES.items()
    }
    return sizes | {
        "screen_order": "hws" if args.screen_order == "hws" else "shw",
        "use_color_input": bool(args.use_color_input),
        "minibatch_random": bool(args.minibatch_random),
    }


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


class _Ring:
    """The arrays of a memory, and which of its slots are valid."""

    def __init__(self, settings: dict[str, Any], screen_dtype: Any, action: Field) -> None:
        self.settings, args = settings, types.SimpleNamespace(**settings)
        self.size, self.history = args.max_replay_memory, args.screen_history
        plane = args.screen_height, args.screen_width
        screen = Field((*plane, _COLOURS) if args.use_color_input else plane, screen_dtype)
        fields = dict(action=action, reward=Field(), screen=screen, terminal=Field((), np.bool_))
        # The frames of a state, the bytes of one that stay together, and the state's shape.
        self.depth, self.unit, state = 1, field_bytes(screen), screen.shape
        if self.is_history_last:
            self.depth, self.unit = self.history, screen.dtype.itemsize
            state = (*plane, self.history)
        elif not args.use_color_input:
            self.depth, state = self.history, (self.history, *plane)
        acting = 1 if args.use_color_input or self.is_history_last else args.train_batch_size
        nbytes = self.size * (sum(map(field_bytes, fields.values())) + _TREE_BYTES_A_SLOT)
        nbytes += acting * self.depth * field_bytes(screen)
        check_memory(nbytes, f"a memory of {self.size:,} screens", "Lower max_replay_memory.")
        self.columns = [self._column(field) for field in fields.values()]
        self.screen_bytes = self.columns[2].reshape(-1).view(np.uint8)
        self.history_buffer = np.zeros((acting, *state), screen.dtype)
        self.stage = Stage(Schema(fields), (), np.zeros(1, np.int64))
        self.pool = BatchPool(Schema(dict.fromkeys(("pre", "post"), Field(state, screen.dtype))))
        self.valid = kernels.make_tree(self.size)  # A mass of 1 for each valid slot.
        self.count = self.current = 0
        self.unbroken = 0  # The newest steps, back to the last terminal one.

    @property
    def is_history_last(self) -> bool:
        return self.settings["screen_order"] == "hws" and not self.settings["use_color_input"]

    def _column(self, field: Field) -> np.ndarray:
        memory = Memory()._zeroed_bytes("column", self.size * field_bytes(field))
        return memory.view(field.dtype).reshape(self.size, *field.shape)

    def append(self, step: dict[str, Any]) -> int:
        self.stage.fill(step, None)
        slot = self.current
        for column, cell in zip(self.columns, self.stage.cells, strict=True):
            column[slot] = cell
        if self.history < self.size:
            set_leaf(self.valid, (slot + self.history) % self.size, 0.0)
            set_leaf(self.valid, slot, float(self.unbroken >= self.history))
        self.unbroken = 0 if self.stage.cells[3] else self.unbroken + 1
        self.current, self.count = (slot + 1) % self.size, max(self.count, slot + 1)
        return slot

    def minibatch(self, slots: np.ndarray) -> Minibatch:
        batch = self.pool.take(slots.shape)
        prestates, poststates = batch.hand_out().values()
        targets = batch.pinned.arrays.targets
        gather_stack_pairs(self.screen_bytes, self.size, slots, targets, self.depth, self.unit)
        actions, rewards, _, terminals = self.columns
        return prestates, actions[slots], rewards[slots], poststates, terminals[slots]


class ReplayMemory:
    """Stores each screen once, and builds states of the last `screen_history` of them.

    A slot is *valid* if it and the `screen_history` slots before it were added in succession, and
    none of those before it is terminal. Every result belongs to the caller.

    Args:
        args: Has `max_replay_memory`, `train_batch_size`, `screen_history`, `screen_height`,
            `screen_width`, `screen_order`, `use_color_input` and `minibatch_random`.
        continuous_action: Actions are `action_group_no` floats, and not one uint8.
        seed: Without one, it takes its seed from `random`.
    """

    def __init__(
        self,
        args: Any,
        state_dtype: Any,
        continuous_action: bool,
        action_group_no: int,
        seed: int | None = None,
    ) -> None:
        settings, action = _settings(args), Field((), np.uint8)
        if continuous_action:
            action = Field(options.whole("action_group_no", action_group_no, 1, 2**32))
        try:
            dtype = Field((), state_dtype).dtype
        except TypeError as error:
            raise TypeError(f"state_dtype: expected a numpy dtype ({error})") from None
        self._ring, self._rng = _Ring(settings, dtype, action), seeded(seed, "ReplayMemory")

    @property
    def size(self) -> int:
        return self._ring.size

    @property
    def count(self) -> int:
        """The slots in use."""
        return self._ring.count

    @property
    def current(self) -> int:
        """The slot that `add` writes next."""
        return self._ring.current

    @property
    def batch_size(self) -> int:
        return self._ring.settings["train_batch_size"]

    @property
    def history_length(self) -> int:
        return self._ring.history

    @property
    def history_buffer(self) -> np.ndarray:
        """Row 0 is the state to act on."""
        return self._ring.history_buffer

    @property
    def actions(self) -> np.ndarray:
        return self._ring.columns[0]

    @property
    def rewards(self) -> np.ndarray:
        return self._ring.columns[1]

    @property
    def terminals(self) -> np.ndarray:
        """Read-only, as they decide which slots are valid."""
        return _read_only(self._ring.columns[3])

    def add(self, action: Any, reward: Any, screen: Any, terminal: Any) -> int:
        """Stores a step with the screen that came after its action, and returns its slot."""
        if self.actions.shape[1:] == (1,) and np.ndim(action) == 0:
            action = [action]
        step = dict(action=action, reward=reward, screen=screen, terminal=terminal)
        slot = self._ring.append(step)
        self.add_to_history_buffer(screen)
        return slot

    def add_to_history_buffer(self, state: Any) -> None:
        """Shifts one screen into `history_buffer`."""
        ring, screens = self._ring, self._ring.columns[2]
        screen = conform(state, screens.shape[1:], screens.dtype, "screen").reshape(-1)
        values = ring.history_buffer[0].reshape(-1)
        if np.may_share_memory(screen, values):
            screen = screen.copy()
        # One flat move shifts every pixel's history. What it spills over is then overwritten.
        shift = 1 if ring.is_history_last else len(screen)
        values[:-shift] = values[shift:]
        if ring.is_history_last:
            values[ring.depth - 1 :: ring.depth] = screen
        else:
            values[-shift:] = screen

    def clear_history_buffer(self) -> None:
        self.history_buffer.fill(0)

    def _check_not_empty(self) -> None:
        if not self.count:
            raise EmptyBufferError("the memory is empty: add a step first")

    def get_state(self, index: int) -> np.ndarray:
        """The screens that end at slot `index`, modulo `count`, whether or not it is valid."""
        try:
            last = operator.index(index)
        except TypeError:
            raise TypeError(f"index: expected a whole number, got {reprlib.repr(index)}") from None
        self._check_not_empty()
        ring = self._ring
        screens = ring.columns[2][[(last - back) % ring.count for back in range(ring.depth)][::-1]]
        if ring.is_history_last:
            return np.moveaxis(screens, 0, -1)
        return screens[0] if ring.settings["use_color_input"] else screens

    def get_current_state(self) -> np.ndarray:
        return self.get_state(self.current - 1)

    def _most(self, max_size: Any) -> int:
        most = options.whole("max_size", max_size, -1, math.inf)
        return self.batch_size if most == -1 else min(most, self.batch_size)

    def get_minibatch(self, max_size: int = -1) -> Minibatch:
        """`(prestates, actions, rewards, poststates, terminals)`, at random or in order."""
        if self._ring.settings["minibatch_random"]:
            return self.get_minibatch_random(max_size)
        return self.get_minibatch_sequential(max_size)

    def get_minibatch_random(self, max_size: int = -1) -> Minibatch:
        """Every valid slot alike, with replacement."""
        slots = np.empty(self._most(max_size), np.int64)
        if not kernels.tree_total(self._ring.valid):
            raise EmptyBufferError(
                f"nothing to sample: no slot is valid, which takes {self.history_length + 1} "
                f"screens in a row of one episode. The memory holds {self.count}"
            )
        kernels.tree_sample(self._ring.valid, self._rng, slots)
        return self._ring.minibatch(slots)

    def get_minibatch_sequential(self, max_size: int = -1) -> Minibatch:
        """From the newest slot backwards, up to the first that is not valid: perhaps none."""
        slots = (self.current - 1 - np.arange(min(self._most(max_size), self.count))) % self.size
        self._check_not_empty()
        length = np.count_nonzero(leaves_of(self._ring.valid)[slots].cumprod())
        return self._ring.minibatch(slots[:length])

    def __getstate__(self) -> dict[str, Any]:
        ring = self._ring
        return _pickles.packed(
            self,
            ("_ring", "_rng"),
            args=ring.settings,
            columns=[column[: ring.count] for column in ring.columns],
            valid=leaves_of(ring.valid)[: ring.count] > 0,
            history_buffer=ring.history_buffer,
            current=ring.current,
            unbroken=ring.unbroken,
            rng=int(self._rng[0]),
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        _pickles.unpack_attributes(self, state)
        actions, _, screens, _ = state["columns"]
        ring = _Ring(state["args"], screens.dtype, Field(actions.shape[1:], actions.dtype))
        ring.count, ring.current = len(screens), state["current"] % ring.size
        for column, stored in zip(ring.columns, state["columns"], strict=True):
            column[: ring.count] = stored
        ring.valid, ring.unbroken = tree_of(state["valid"], ring.size), state["unbroken"]
        ring.history_buffer[:] = state["history_buffer"]
        self._ring, self._rng = ring, np.array([state["rng"]], np.uint64)
