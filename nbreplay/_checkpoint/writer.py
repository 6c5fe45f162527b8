"""Writes a checkpoint's sections to new files, but for the chunks that earlier files hold."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from nbreplay._checkpoint import index
from nbreplay._checkpoint.files import DATA_NAME, Files, data_name
from nbreplay._checkpoint.index import CHUNK, UNUSED, Source
from nbreplay._checkpoint.progress import Meter
from nbreplay._checkpoint.tables import BLOCK_BYTES, Table, blocks_of, checksums_of
from nbreplay._checkpoint.workers import Scratch, share_out
from nbreplay._errors import CheckpointError

# Space comes back a file at a time, so each is a small share. Each also costs a sync.
_FILES, _LEAST_FILE_BYTES = 32, 8 << 20
_MOVED_SHARE = 0.01  # Of the checkpoint, that a save spends on emptying half-unused files.
_NEW = -1  # In place of a file's number.

_Job = tuple[Table, np.ndarray, int]


class _Sink(contextlib.ExitStack):
    """One thread's new files."""

    def __init__(self, files: Files, numbers: Iterator[int], file_bytes: int) -> None:
        super().__init__()
        self._files, self._numbers, self._file_bytes = files, numbers, file_bytes
        self._file: BinaryIO | None = None
        self._number = self._filled = 0

    def append(self, data: np.ndarray, chunks: np.ndarray) -> None:
        """Writes these chunks' data, and notes in them where it went."""
        if self._file is None or self._filled >= self._file_bytes:
            self.close()
            self._number, self._filled = next(self._numbers), 0
            self._file = self.enter_context(self._files.create(data_name(self._number)))
        self._file.write(data.data)
        chunks["file"] = self._number
        chunks["offset"] = self._filled + np.cumsum(chunks["length"]) - chunks["length"]
        self._filled += len(data)


class Writer:
    def __init__(self, files: Files, earlier: np.ndarray, meter: Meter) -> None:
        """`earlier` holds the chunks of the checkpoint that is there, if any."""
        self._files, self._meter = files, meter
        self._earlier = earlier[np.argsort(earlier["xxh64"])]
        self._checksums = self._earlier["xxh64"].copy()
        taken = [int(found[1]) for found in map(DATA_NAME.fullmatch, files.names()) if found]
        self._first_number = max(taken, default=0) + 1
        self._numbers = itertools.count(self._first_number)

    def _sink(self) -> _Sink:
        file_bytes = max(self._meter.total // _FILES, _LEAST_FILE_BYTES)
        return _Sink(self._files, self._numbers, file_bytes)

    def _look_up(self, chunks: np.ndarray) -> None:
        """Points each chunk at an earlier one with its checksum, or else at the block."""
        chunks["file"], chunks["offset"] = _NEW, np.cumsum(chunks["length"]) - chunks["length"]
        if len(self._earlier):
            places = np.searchsorted(self._checksums, chunks["xxh64"])
            found = self._earlier[np.minimum(places, len(self._earlier) - 1)]
            alike = (found["xxh64"] == chunks["xxh64"]) & (found["length"] == chunks["length"])
            chunks[alike] = found[alike]

    def _work(self, jobs: Iterator[_Job]) -> None:
        scratch, stored = Scratch(), Scratch()
        with self._sink() as sink, contextlib.closing(Source(self._files)) as source:
            for table, chunks, at in jobs:
                rest = block = scratch.of(int(chunks["length"].sum()))
                table.read(at, block)
                chunks["xxh64"] = checksums_of(block, chunks["length"])
                self._look_up(chunks)
                for some, number, offset, length in list(index.spans_of(chunks)):
                    data, rest = rest[:length], rest[length:]
                    if number == _NEW or not _holds(source, number, offset, data, stored):
                        sink.append(data, chunks[some])
                self._meter.add(len(block))

    def _sparse_files(self, chunks: np.ndarray) -> list[int]:
        """The earlier files to empty: what is cheap, and what keeps the folder within bounds."""
        numbers, places = np.unique(chunks["file"], return_inverse=True)
        used = dict(zip(numbers.tolist(), np.bincount(places, chunks["length"]), strict=True))
        sizes = {number: self._files.size(data_name(number)) for number in used}
        total, folder, moved, chosen = sum(used.values()), sum(sizes.values()), 0, []
        for number in sorted(used, key=lambda number: used[number] / sizes[number]):
            is_cheap = moved + used[number] <= _MOVED_SHARE * total
            if 2 * used[number] < sizes[number] and (is_cheap or folder > 2 * total):
                moved, folder = moved + used[number], folder - sizes[number] + used[number]
                chosen.append(number)
        return chosen

    def _move_out(self, chunks: np.ndarray, source: Source) -> None:
        moving = np.flatnonzero(np.isin(chunks["file"], self._sparse_files(chunks)))
        moved, scratch = chunks[moving], Scratch()
        with self._sink() as sink:
            for some, _ in blocks_of(moved["length"]):
                sink.append(source.read_chunks(moved[some], scratch), moved[some])
        chunks[moving] = moved

    def _unused(self, chunks: np.ndarray, sizes: dict[int, int], source: Source) -> np.ndarray:
        used = chunks[chunks["file"] < self._first_number]
        used = used[np.lexsort((used["offset"], used["file"]))]
        reached = {number: 0 for number in sizes if number < self._first_number}
        spans = [span[1:] for span in index.spans_of(used)]
        unused, scratch = [], Scratch()
        for number, start, length in spans + [(number, sizes[number], 0) for number in reached]:
            for offset in range(reached[number], start, BLOCK_BYTES):
                source.read(number, offset, block := scratch.of(min(BLOCK_BYTES, start - offset)))
                checksum = checksums_of(block, np.array([len(block)]))[0]
                unused.append((number, offset, len(block), checksum))
            reached[number] = start + length
        return np.array(unused, CHUNK)

    def write(self, tables: Mapping[str, Table], threads: int) -> dict[str, Any]:
        """Returns what the manifest says of the files."""
        lengths = [table.chunk_lengths() for table in tables.values()]
        chunks = np.zeros(sum(map(len, lengths)), CHUNK)
        chunks["length"] = np.concatenate([np.empty(0, np.int64), *lengths])
        counts = dict(zip(tables, map(len, lengths), strict=True))
        sections = np.split(chunks, np.cumsum([*counts.values()], dtype=np.int64))
        jobs = [
            (table, section[some], at)
            for table, section in zip(tables.values(), sections, strict=False)
            for some, at in blocks_of(section["length"])
        ]
        self._meter.total = sum(table.nbytes for table in tables.values())
        share_out(jobs, self._work, threads, self._meter.show)
        with contextlib.closing(Source(self._files)) as source:
            if len(self._earlier):
                self._move_out(chunks, source)
            numbers = np.unique(chunks["file"]).tolist()
            sizes = {number: self._files.size(data_name(number)) for number in numbers}
            unused = self._unused(chunks, sizes, source)
        chunks, counts[UNUSED] = np.concatenate([chunks, unused]), len(unused)
        with self._files.create(data_name(number := next(self._numbers))) as file:
            file.write(chunks.view(np.uint8).data)
        self._meter.show()
        return {
            "sections": [{"name": name, "chunks": count} for name, count in counts.items()],
            "index": dict(number=number, bytes=chunks.nbytes, xxh64=index.checksum_text(chunks)),
            "files": [dict(number=number, bytes=size) for number, size in sizes.items()],
        }


def _holds(source: Source, number: int, offset: int, data: np.ndarray, scratch: Scratch) -> bool:
    """A checksum only finds the place: what lies there may have been damaged since."""
    try:
        source.read(number, offset, stored := scratch.of(len(data)))
    except (CheckpointError, OSError) as error:
        if isinstance(error, OSError) and not error.errno:  # Raised by a signal handler.
            raise
        return False
    return np.array_equal(stored, data)
