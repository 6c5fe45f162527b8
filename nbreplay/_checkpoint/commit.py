"""Replaces the checkpoint in a folder, atomically.

Data files are never changed, and the manifest is replaced by one rename once they are all on the
disk. So a save that stops anywhere leaves a whole checkpoint, and files that no manifest lists.
"""

import contextlib
import errno
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from nbreplay._checkpoint import index, manifest
from nbreplay._checkpoint.files import DATA_NAME, DRAFT, MANIFEST, Folder, data_name, is_unfinished
from nbreplay._checkpoint.progress import Meter
from nbreplay._checkpoint.tables import Table
from nbreplay._checkpoint.workers import thread_count
from nbreplay._checkpoint.writer import Writer
from nbreplay._errors import CheckpointError
from nbreplay._storage.folders import make_folder, refuse_others

_EXPECTED = "an empty folder, or one that holds only a checkpoint"
_BACKUP = re.compile(r"manifest\.json(~|\.bak)|\.manifest\.json\.sw.")  # An editor's, left alone.


def _is_ours(name: str) -> bool:
    return name in (MANIFEST, DRAFT) or bool(DATA_NAME.fullmatch(name) or _BACKUP.fullmatch(name))


def _check_ours(folder: Folder) -> None:
    refuse_others(folder.path, _is_ours, _EXPECTED)
    if MANIFEST in (names := folder.names()):
        try:
            index.read_manifest(folder)
        except manifest.NewerFormatError:
            raise
        except CheckpointError as error:
            # A damaged manifest of ours may be replaced. Our data files show that it is one.
            if isinstance(error, manifest.ForeignError) or not any(map(DATA_NAME.fullmatch, names)):
                refuse_others(folder.path, MANIFEST.__ne__, _EXPECTED)


def mark_lost_manifest(folder: Folder) -> None:
    """With an empty one. Else a draft would make the data beside it look like a save's debris."""
    if MANIFEST not in folder.names():
        (folder.path / MANIFEST).touch()


def _sweep(folder: Folder) -> None:
    """Removes the debris of saves. Where the manifest is damaged or lost, no data file is that."""
    debris = set(filter(DATA_NAME.fullmatch, names := folder.names()))
    if not is_unfinished(names):
        try:
            debris -= set(map(data_name, index.listed_files(folder, index.read_manifest(folder))))
        except CheckpointError:
            debris.clear()
    for name in (*debris, DRAFT):
        (folder.path / name).unlink(missing_ok=True)


def _sync(path: Path) -> None:
    """Makes the names in a folder survive a power cut, where the system can."""
    if hasattr(os, "O_DIRECTORY"):
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EBADF, errno.EINVAL, errno.EOPNOTSUPP):
                raise


def replace_manifest(
    folder: Folder,
    made: list[Path],
    write: Callable[[], bytes],
    sweep: Callable[[Folder], object],
    check: Callable[[], None] = lambda: None,
) -> None:
    """`write` stores the data and returns its manifest. `check` runs just before the rename."""
    try:
        with folder.create(DRAFT) as draft:
            _sync(folder.path)  # The draft marks a first save's data as unfinished.
            draft.write(write())
        for synced in (folder.path, *(new.parent for new in made)):
            _sync(synced)
        check()
    except BaseException:
        with contextlib.suppress(OSError):
            sweep(folder)
        raise
    os.replace(folder.path / DRAFT, folder.path / MANIFEST)
    _sync(folder.path)  # Else a power cut might bring back the old manifest, without its data.
    with contextlib.suppress(OSError):  # The checkpoint is saved, and the next save sweeps too.
        sweep(folder)


def commit(path: Path, said: dict[str, Any], tables: Mapping[str, Table], meter: Meter) -> None:
    made, folder, placed = make_folder(path), Folder(path), dict[str, Any]()

    def write() -> bytes:
        threads = thread_count(sum(table.nbytes for table in tables.values()))
        placed.update(Writer(folder, meter).write(tables, threads))
        return manifest.sealed(said | placed)

    def check() -> None:
        """Where the file system has no locks, another save may have swept the files away."""
        for number, nbytes in index.listed_files(folder, placed).items():
            index.check_size(folder, number, nbytes)

    with folder.locked(shared=False):
        _check_ours(folder)
        if not is_unfinished(folder.names()):
            mark_lost_manifest(folder)
        _sweep(folder)
        replace_manifest(folder, made, write, _sweep, check)
