"""Decides when a `Disk` buffer asks for a batch's pages ahead."""

import sys

if sys.platform != "win32":
    import resource

# Asking makes a batch from the disk several times faster, and one from the cache as much slower.
_BATCHES_AFTER_A_READ = 8


def _disk_reads() -> int:
    if sys.platform == "win32":
        return 0
    usage = resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
    return usage.ru_inblock + usage.ru_majflt


class Readahead:
    """Entered around each gather, it says whether recent ones had to read from the disk."""

    def __init__(self) -> None:
        self._batches_left = self._reads = 0

    def __enter__(self) -> bool:
        self._reads = _disk_reads()
        return self._batches_left > 0

    def __exit__(self, *_: object) -> None:
        has_read = _disk_reads() != self._reads
        self._batches_left = _BATCHES_AFTER_A_READ if has_read else self._batches_left - 1
