"""Who is left to end a wait."""

import os
import threading
from pathlib import Path

ADDING, SAMPLING = range(2)
PATIENCE_SECONDS = 3.0  # For a successor to make its first call.


def nobody_to(verb: str) -> str:
    return f"No other thread or process is left to {verb}; to wait for a new one, give a timeout"


class Threads:
    """Of a buffer in one process. Any thread might be about to call it."""

    def note(self, call: int) -> None:
        """This caller makes that kind of call."""

    def are_gone(self, call: int) -> bool:
        return threading.active_count() == 1


def _is_running(process: int) -> bool:
    """A signal would also reach a killed child that its parent has yet to join."""
    try:
        status = Path(f"/proc/{process}/stat").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return False
    return status.rpartition(b")")[2].split()[0] not in (b"Z", b"X")


class Processes(Threads):
    """Of a `Shared` buffer, listed in its memory under its lock."""

    def __init__(self, numbers: memoryview) -> None:
        half = len(numbers) // 2
        self._lists, self._listed = (numbers[:half], numbers[half : 2 * half]), [0, 0]

    def note(self, call: int) -> None:
        if self._listed[call] != (own := os.getpid()):
            listed = self._lists[call]
            for place, process in enumerate(listed):
                if process in (0, own) or not _is_running(process):
                    listed[place] = own
                    break
            self._listed[call] = own

    def are_gone(self, call: int) -> bool:
        """Until one has made that call, it may still be starting."""
        listed = set(self._lists[call]) - {0}
        others = listed - {os.getpid()}
        if not listed or (others != listed and not super().are_gone(call)):
            return False
        return bool(others) and not any(map(_is_running, others))
