"""A section of a checkpoint, as it lies in a live buffer."""

import math
from collections.abc import Sequence

import numpy as np

from nbreplay.kernels._pinned import address_of
from nbreplay.kernels._tables import SOURCE, move_rows
from nbreplay.kernels._xxh64 import checksum_chunks

# Chunks are handled in blocks of about this size, which stay in cache between copy and checksum.
BLOCK_BYTES = 1 << 20

# A save writes the index and the chunks at both ends of each ring again. A chunk of this factor
# times the root of the ring's bytes makes the sum of those least.
_CHUNK_FACTOR, _LEAST_CHUNK, _USUAL_CHUNK = 4, 256, 4096


def checksums_of(block: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    checksums = np.empty(len(lengths), np.uint64)
    checksum_chunks(block, np.array(lengths, np.int64), checksums)
    return checksums


def blocks_of(lengths: np.ndarray) -> list[tuple[slice, int]]:
    """Groups consecutive chunks, and gives the bytes that stand before each group."""
    starts = np.cumsum(lengths) - lengths
    firsts = np.flatnonzero(np.diff(starts // BLOCK_BYTES, prepend=-1)).tolist()
    stops = [*firsts[1:], len(lengths)]
    return [(slice(a, b), int(starts[a])) for a, b in zip(firsts, stops, strict=False)]


class Table:
    """Rows `firsts[s]` to `stops[s]` of each stream s in turn, a row being its columns in turn.

    A column is an array with an entry for each slot. Each stream has `pitch` slots, of which the
    first `rows` are its ring.
    """

    def __init__(
        self,
        columns: Sequence[np.ndarray],
        firsts: np.ndarray,
        stops: np.ndarray,
        rows: int,
        pitch: int | None = None,
    ) -> None:
        self.columns = [column for column in columns if column.size]
        self._rows, self._pitch = rows, pitch or rows
        self._spans = firsts, stops = np.array(firsts, np.int64), np.array(stops, np.int64)
        slots = (len(stops) - 1) * self._pitch + rows
        if any(len(column) < slots for column in self.columns):
            raise IndexError("a column is shorter than its table")
        sources = [(address_of(c), c.strides[0], c[:1].nbytes) for c in self.columns]
        self._sources = np.array(sources, SOURCE)
        self.width = int(self._sources["width"].sum())
        self._ends = np.cumsum(stops - firsts)
        self.nbytes = int(self._ends[-1]) * self.width

    @classmethod
    def whole(cls, array: np.ndarray) -> "Table":
        return cls([array], np.array([0]), np.array([len(array)]), len(array))

    def chunk_lengths(self) -> np.ndarray:
        """Chunks end at fixed row numbers, so one whose rows are unchanged is found again."""
        if not self.nbytes:
            return np.empty(0, np.int64)
        wanted = _CHUNK_FACTOR * math.isqrt(self._rows * self.width)
        each = max(1, min(max(wanted, _LEAST_CHUNK), _USUAL_CHUNK) // self.width)
        held = self._spans[1] > self._spans[0]
        firsts, stops = self._spans[0][held], self._spans[1][held]
        counts = (stops - 1) // each - firsts // each + 1
        ends = np.cumsum(counts)
        rows = np.full(ends[-1], each, np.int64)
        rows[ends - counts] -= firsts % each
        rows[ends - 1] -= -stops % each
        rows *= self.width
        return rows

    def _move(self, at: int, block: np.ndarray, into_block: bool) -> None:
        number = at // self.width
        stream = int(np.searchsorted(self._ends, number, "right"))
        row = int(self._spans[1][stream] - (self._ends[stream] - number))
        move_rows(
            self._sources, self._rows, self._pitch, self._spans, stream, row, block, into_block
        )

    def read(self, at: int, block: np.ndarray) -> None:
        """Fills `block` with the whole rows that start at byte `at` of the section."""
        self._move(at, block, into_block=True)

    def write(self, at: int, block: np.ndarray) -> None:
        self._move(at, block, into_block=False)
