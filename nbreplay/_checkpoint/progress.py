"""Tells a user how far a save or a load has come."""

import contextlib
import reprlib
import threading
from collections.abc import Callable, Iterator

Progress = Callable[[int, int], object] | bool | None


class Meter:
    """Any thread adds to it, and the caller's own shows it."""

    def __init__(self, show: Callable[[int, int], object] | None = None) -> None:
        self.total, self._done, self._show, self._lock = 0, 0, show, threading.Lock()

    def add(self, nbytes: int) -> None:
        with self._lock:
            self._done += nbytes

    def show(self) -> None:
        if self._show is not None:
            self._show(self._done, self.total)


@contextlib.contextmanager
def meter_for(progress: Progress, title: str) -> Iterator[Meter]:
    if progress is None or progress is False or callable(progress):
        yield Meter(progress or None)
        return
    if progress is not True:
        raise TypeError(
            f"progress: expected True or a function of (done, total), got {reprlib.repr(progress)}"
        )
    try:
        from tqdm.auto import tqdm
    except ImportError as error:
        raise ImportError("progress=True needs the extra nbreplay[progress]") from error
    with tqdm(desc=title, unit="B", unit_scale=True) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield Meter(show)
