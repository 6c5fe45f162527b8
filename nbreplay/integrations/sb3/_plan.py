"""How to make the buffer behind one of SB3's, which waits until there is a step to store."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

import nbreplay as nr


def global_seed() -> int:
    """One from the generator that an algorithm's `seed=` sets."""
    return int(np.random.randint(2**63, dtype=np.int64))  # noqa: NPY002


class Plan:
    """Refuses bad options now, and not at the first add.

    Args:
        steps: How many each stream is to hold.
        stack_axes: Where the frames may be, likeliest first.
        options: The rest of `nbreplay.ReplayBuffer`'s arguments.
    """

    def __init__(
        self,
        steps: int,
        view: nr.Transitions,
        stack_axes: Sequence[int],
        storage: Any,
        **options: Any,
    ) -> None:
        least_rows = 2 * view.frame_stack + view.n_step
        self.rows = max(steps + view.frame_stack, least_rows)
        make = functools.partial(nr.ReplayBuffer, **options)
        self._smallest = functools.partial(make, least_rows * options["streams"])
        self._views: list[nr.Transitions] = []
        refusals = []
        for axis in stack_axes:
            try:
                self._smallest(view=(own := dataclasses.replace(view, stack_axis=axis))).close()
                self._views.append(own)
            except ValueError as refusal:
                refusals.append(refusal)
        if not self._views:
            raise refusals[0]
        self._whole = functools.partial(
            make, self.rows * options["streams"], storage=storage, seed=global_seed()
        )

    def allocate(self) -> nr.ReplayBuffer:
        return self._whole(view=self._views[0])

    def change_axis_for(self, step: dict[str, Any]) -> bool:
        """Moves on to the other axis, if there is one and this step fits it."""
        if len(self._views) == 1:
            return False
        with self._smallest(view=self._views[1]) as probe:
            try:
                probe.add(step)
            except ValueError:
                return False
        del self._views[0]
        return True
