"""Fresh processes, and what Linux counts of this one."""

import concurrent.futures
import ctypes
import mmap
import multiprocessing
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock


def in_fresh_process(title: str, part: Callable[..., Any], *args: Any, **variables: str) -> Any:
    """So that it inherits no other part's heap."""
    print(f"Measuring {title}", flush=True)
    spawn = multiprocessing.get_context("spawn")
    with (
        mock.patch.dict(os.environ, variables),
        concurrent.futures.ProcessPoolExecutor(1, spawn) as pool,
    ):
        return pool.submit(part, *args).result()


def _counted(file: str, name: str) -> int:
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


def resident_bytes() -> int:
    ctypes.CDLL(None).malloc_trim(0)  # Else growth could hide in what is free but resident.
    return 1024 * _counted("status", "VmRSS")


def private_bytes() -> int:
    """What RLIMIT_DATA limits."""
    return 1024 * _counted("status", "VmData")


def bytes_written() -> int:
    return _counted("io", "wchar")


def peak_growth(call: Callable[[], object]) -> int:
    """The most resident memory that `call` adds at any time."""
    before = resident_bytes()
    Path("/proc/self/clear_refs").write_text("5")
    _held = call()
    return max(1024 * _counted("status", "VmHWM"), resident_bytes()) - before


def evict(folder: Path) -> None:
    """Drops its files from the system's cache, those that are mapped too."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        if f"{folder.resolve()}/" in line:
            start, stop = (int(bound, 16) for bound in line.split()[0].split("-"))
            pages = ctypes.c_void_p(start), ctypes.c_size_t(stop - start)
            ctypes.CDLL(None).madvise(*pages, mmap.MADV_DONTNEED)
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
