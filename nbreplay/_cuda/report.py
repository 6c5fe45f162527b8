"""What the host knows of a buffer on a GPU, which it asks as seldom as it can."""

import numpy as np

from nbreplay._cuda.kernels import state
from nbreplay._cuda.queue import Queue
from nbreplay._cuda.resident import Resident
from nbreplay._views.base import View
from nbreplay.kernels import _view
from nbreplay.kernels._items import needs_wide_ids

_NOTICES = {
    state.LOOKS_LIKE_FILLER: _view.UNDECLARED_AUTORESET,
    state.MOSTLY_BREAKS: _view.MOSTLY_BREAKS,
}


class Report:
    def __init__(self, queue: Queue, resident: Resident, view: View, streams: int) -> None:
        self._queue, self._resident, self._streams = queue, resident, streams
        self._step_rows, self._history = view._most_step_rows(), view._history()
        self.surely_held = 0  # At least this many items exist.
        self._most_written = 0  # No stream has had more rows.
        self._ids_are_wide = False
        self._next_ticket, self._last_overflow = 1, 0
        self._warned = self._news = 0

    def tickets(self, count: int) -> int:
        """The first of as many new ones."""
        self._next_ticket += count
        return self._next_ticket - count

    def expect_steps(self, times: int, streams: int) -> None:
        self.surely_held -= streams * (times * self._step_rows + self._history)
        self._most_written += times * self._step_rows

    def read(self) -> list[int]:
        """Waits for the GPU."""
        cells = self._queue.download(self._resident.report, state.REPORT_CELLS, np.int64).tolist()
        self.surely_held = cells[state.ITEMS]
        self._news |= self._noticed(cells) & ~self._warned
        if cells[state.OVERFLOWED] != self._last_overflow:
            self._news |= _view.OVERFLOWED
            self._last_overflow = cells[state.OVERFLOWED]
        return cells

    @staticmethod
    def _noticed(cells: list[int]) -> int:
        return sum(notice for cell, notice in _NOTICES.items() if cells[cell])

    def take_news(self) -> int:
        """The notices that the user should now be warned of."""
        news, self._news = self._news, 0
        self._warned |= news & ~_view.OVERFLOWED
        return news

    def refused_step(self, ticket: int, count: int) -> int | None:
        """The first planned step whose stack jumps. If there is one, the call is off."""
        news, cells = self._news, self.read()
        if cells[state.UNSHIFTED] < ticket:
            return None
        if cells[state.OVERFLOWED] == ticket:
            self._news = self._news & ~_view.OVERFLOWED | news
        return ticket + count - 1 - cells[state.UNSHIFTED]

    def written(self) -> np.ndarray:
        """Waits for the GPU."""
        return self._queue.download(self._resident.written, self._streams, np.int64)

    def ids_are_wide(self) -> bool:
        if not self._ids_are_wide and self._most_written * self._streams > 2**31:
            self._note_written(self.written())
        return self._ids_are_wide

    def _note_written(self, written: np.ndarray) -> None:
        self._most_written, self._ids_are_wide = int(written.max()), needs_wide_ids(written)

    def counters(self) -> np.ndarray:
        """One COUNTERS."""
        cells, counters = self.read(), np.zeros(1, _view.COUNTERS)
        counters[0] = (*cells[: len(_view.STATS)], self._noticed(cells), self._warned)
        return counters

    def restore(self, counters: np.ndarray, written: np.ndarray) -> None:
        cells = np.zeros(state.REPORT_CELLS, np.int64)
        cells[: len(_view.STATS)] = [counters[0][name] for name in _view.STATS]
        for cell, notice in _NOTICES.items():
            cells[cell] = counters[0].noticed & notice
        self._warned = int(counters[0].warned)
        self._note_written(written)
        self._queue.gpu.upload(self._resident.report, cells, self._queue.stream)
