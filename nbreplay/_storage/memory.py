"""Storage in this process's memory."""

import contextlib
import dataclasses
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nbreplay._storage.base import Storage
from nbreplay.kernels._memory import CACHE_LINE
from nbreplay.kernels._pinned import address_of

_HUGE_PAGE = 2 << 20
_NOT_WORTH_ASKING = 16 << 20
_ADDRESS_SPACE = 1 << 56
_WAYS_OUT = (
    "Use a smaller capacity or dtype, or store each frame once with Transitions(frame_stack=...). "
    "The other ways out, compress= and Disk storage, are not in this release."
)


def format_bytes(nbytes: int) -> str:
    for unit, power in (("TB", 12), ("GB", 9), ("MB", 6), ("kB", 3)):
        if nbytes >= 10**power:
            return f"{nbytes / 10**power:,.1f} {unit}"
    return f"{nbytes} bytes"


def _control_group_limits(root: Path) -> Iterator[int]:
    """What a container or a batch scheduler allows, for this process's group and its parents."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            file = "memory.limit_in_bytes" if controllers else "memory.max"
            path = Path(group.lstrip("/"))
            for folder in (path, *path.parents):
                with contextlib.suppress(OSError, ValueError):
                    yield int((root / "sys/fs/cgroup" / controllers / folder / file).read_text())


def available_memory(root: Path = Path("/")) -> int:
    """The least of the limits that the system reports."""
    limits = [_ADDRESS_SPACE]
    with contextlib.suppress(OSError, ValueError):
        limits += _control_group_limits(root)
    try:
        table = dict(line.split()[:2] for line in (root / "proc/meminfo").read_text().splitlines())
        limits.append((int(table["MemAvailable:"]) + int(table["SwapFree:"])) * 1024)
    except (OSError, KeyError, ValueError):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(limits)


def check_memory(nbytes: int, what: str, advice: str) -> None:
    """The system grants more than it has, and kills the process that goes on to use it."""
    if nbytes > _NOT_WORTH_ASKING and nbytes > (available := available_memory()):
        raise MemoryError(
            f"{what} needs {format_bytes(nbytes)}, but only {format_bytes(available)} of memory "
            f"is available. {advice}"
        )


def aligned_part(memory: np.ndarray, nbytes: int, alignment: int = CACHE_LINE) -> np.ndarray:
    start = -address_of(memory) % alignment
    return memory[start : start + nbytes]


def _mapped_zeros(nbytes: int) -> np.ndarray:
    """Pages are taken as they are first written. Huge ones spare random reads their TLB misses."""
    try:
        pages = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"the system refused {format_bytes(nbytes)}: {error}") from error
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return aligned_part(np.frombuffer(pages, np.uint8), nbytes, _HUGE_PAGE)


@dataclasses.dataclass(frozen=True)
class Memory(Storage):
    """Keeps a buffer in this process's memory."""

    __module__ = "nbreplay"

    def _check_room(self, nbytes: int, what: str) -> None:
        check_memory(nbytes, what, _WAYS_OUT)

    def _zeroed_bytes(self, name: str, nbytes: int) -> np.ndarray:
        if nbytes >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
            return _mapped_zeros(nbytes)
        return aligned_part(np.zeros(nbytes + CACHE_LINE, np.uint8), nbytes)
