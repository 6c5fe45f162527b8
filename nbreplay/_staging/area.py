"""A bounded queue of copies, between a user's own threads."""

import threading
import time
from collections import deque
from typing import Any, NoReturn, Self

from nbreplay._schema import options
from nbreplay._staging.bell import Bell, seconds_of
from nbreplay._staging.copies import Copier
from nbreplay._staging.devices import destination_for

_MAX_ITEMS = 1024
_MAX_CAPACITY = 2**20


class StagingArea:
    """Carries copies of nested items between threads, oldest first.

    Args:
        num_data: The items that each `stage` takes and each `unstage` returns.
        capacity: How many `stage` calls it holds.
        device: `"cpu"` or a CUDA device, to get torch tensors there in place of numpy arrays.
    """

    __module__ = "nbreplay"

    def __init__(self, num_data: int = 1, *, capacity: int = 2, device: Any = None) -> None:
        count = options.whole("num_data", num_data, 1, _MAX_ITEMS)
        self._names = [f"items[{number}]" for number in range(count)]
        self._capacity = options.whole("capacity", capacity, 1, _MAX_CAPACITY)
        self._copier = Copier()
        self._destination = destination_for(device, self._copier)
        self._parcels: deque[Any] = deque()
        self._lock = threading.RLock()  # Re-entrant, so that a signal handler can close.
        self._arrival, self._room = Bell(), Bell()
        self._closed = False

    def stage(self, *items: Any, timeout: float | None = None) -> None:
        """Copies the items in. While it is full, waits `timeout` seconds, or for ever."""
        if len(items) != len(self._names):
            raise ValueError(f"items: expected num_data={len(self._names)}, got {len(items)}")
        deadline = time.monotonic() + (seconds := seconds_of(timeout))
        if self._closed:
            self._refuse_as_closed()
        # Before the wait, so that the copy overlaps the consumer's work, and bad items never wait.
        parcel = self._destination.send(items, self._names)
        while not self._admit(parcel):
            if (remaining := deadline - time.monotonic()) <= 0:
                raise TimeoutError(
                    f"the staging area is still full after {seconds:g} s, "
                    f"at its capacity of {self._capacity}"
                )
            self._room.wait(remaining)
        self._ring()

    def _admit(self, parcel: Any) -> bool:
        with self._lock:
            if self._closed:
                self._refuse_as_closed()
            if has_room := len(self._parcels) < self._capacity:
                self._parcels.append(parcel)
            return has_room

    def unstage(self, timeout: float | None = None) -> tuple[Any, ...]:
        """The oldest items, which belong to the caller. While it is empty, waits as in `stage`."""
        deadline = time.monotonic() + (seconds := seconds_of(timeout))
        while (parcel := self._oldest()) is None:
            if (remaining := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"the staging area is still empty after {seconds:g} s")
            self._arrival.wait(remaining)
        self._ring()
        return self._destination.receive(parcel)

    def _oldest(self) -> Any:
        with self._lock:
            if self._parcels:
                return self._parcels.popleft()
            if self._closed:
                self._refuse_as_closed()
            return None

    def _ring(self) -> None:
        """A ring wakes one thread, so each passes it on while another could go ahead."""
        if self._parcels or self._closed:
            self._arrival.ring()
        if len(self._parcels) < self._capacity or self._closed:
            self._room.ring()

    def _refuse_as_closed(self) -> NoReturn:
        self._ring()
        raise ValueError("the staging area is closed")

    def close(self) -> None:
        """Makes `stage` raise `ValueError`, and `unstage` too once it is empty, even in a wait."""
        with self._lock:
            self._closed = True
        self._copier.forget()
        self._ring()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return len(self._parcels)

    def __repr__(self) -> str:
        state = f"staged={len(self)}{', closed' if self._closed else ''}"
        return f"StagingArea({state}, num_data={len(self._names)}, capacity={self._capacity})"
