"""The calls that wait: for items, and for the limiter."""

import math
import time
from collections.abc import Callable
from typing import Any

from nbreplay._buffer.arguments import Shape, draws_in
from nbreplay._buffer.engine import Engine
from nbreplay._buffer.lifecycle import Lifecycle
from nbreplay._errors import EmptyBufferError

_POLL_SECONDS = 0.05  # A process may be killed before it wakes a waiter.


class Waiting(Lifecycle):
    """The part of `ReplayBuffer` that waits. Each method is called with the lock held."""

    def _wait_until(self, is_ready: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not is_ready():
            if (remaining := deadline - time.monotonic()) <= 0:
                return False
            try:
                self._waiting += 1
                self._arrived.wait(min(remaining, _POLL_SECONDS))
            finally:
                self._waiting -= 1
        return True

    def _has_started(self, engine: Engine) -> bool:
        """Whether the limiter's `min_size` is reached, or was at an earlier draw."""
        limiter = self._design.limiter
        return (
            limiter is None or engine.size() >= limiter.min_size or engine.drawn_and_added()[0] > 0
        )

    def _limiter_holds_samples(self, engine: Engine) -> bool:
        if (limiter := self._design.limiter) is None:
            return False
        return (
            not self._has_started(engine)
            or limiter._lead(*engine.drawn_and_added()) > limiter.tolerance
        )

    def _may_sample(self, shape: Shape) -> bool:
        if (engine := self._engine_if_known()) is None:
            return False
        if engine.can_sample(shape):
            return not self._limiter_holds_samples(engine)
        draws = draws_in(shape)
        if self._limited and draws > tuple(self._wanted) and self._design.could_give(shape):
            self._wanted[0], self._wanted[1] = draws
            self._arrived.notify_all()
        return False

    def _may_add(self) -> bool:
        engine, limiter = self._engine_if_known(), self._design.limiter
        if engine is None or limiter is None:
            return True
        if limiter._lead(*engine.drawn_and_added()) >= -limiter.tolerance:
            return True
        # Whatever the ratio, a sample that lacks items is never left waiting for a waiting add.
        count, batch_size = self._wanted if self._wanted[1] else (1, 1)
        return not (self._has_started(engine) and engine.can_draw(count, batch_size))

    def _wait_to_sample(self, shape: Shape, seconds: float) -> Engine:
        if not self._may_sample(shape):
            if seconds:
                self._design.check_worth_waiting(shape)
            if not self._wait_until(lambda: self._may_sample(shape), seconds):
                raise self._refusal(shape, f"after {seconds:g} s" if seconds else "yet")
        return self._known()

    def _refusal(self, shape: Shape, when: str) -> EmptyBufferError:
        engine, limiter = self._engine, self._design.limiter
        if engine is None or limiter is None or not self._limiter_holds_samples(engine):
            return self._design.shortage(shape, engine.left() if engine else None, when)
        drawn, added = engine.drawn_and_added()
        return EmptyBufferError(
            f"nothing to sample {when}: {limiter} waits for more steps, with {engine.size()} items "
            f"held, {added} steps added and {drawn} items drawn"
        )

    def _wait_to_add(self, seconds: float | None, *steps: Any) -> None:
        """`steps` are as `Engine.arrivals` takes them. Bad ones are refused without a wait."""
        self._known().arrivals(*steps)
        if not self._wait_until(self._may_add, math.inf if seconds is None else seconds):
            drawn, added = self._known().drawn_and_added()
            raise TimeoutError(
                f"nothing was added after {seconds:g} s: {self._design.limiter} waits for more "
                f"samples, with {added} steps added and {drawn} items drawn"
            )

    def _after_adding(self) -> None:
        if not (self._limited and self._engine and self._limiter_holds_samples(self._engine)):
            self._arrived.notify_all()

    def _after_sampling(self) -> None:
        was_wanted = self._wanted[1]
        self._wanted[0] = self._wanted[1] = 0  # Samples that still lack items say so again.
        if was_wanted or (self._waiting and self._may_add()):
            self._arrived.notify_all()
