"""Replaces the checkpoint in a folder, atomically.

Data files are never changed, and the manifest is replaced by one rename once they are all on the
disk. So a save that stops anywhere leaves a whole checkpoint, and files that no manifest lists.
"""

import contextlib
import errno
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nbreplay._checkpoint import index, manifest
from nbreplay._checkpoint.files import DATA_NAME, DRAFT, MANIFEST, Folder, data_name
from nbreplay._checkpoint.progress import Meter
from nbreplay._checkpoint.tables import Table
from nbreplay._checkpoint.workers import thread_count
from nbreplay._checkpoint.writer import Writer
from nbreplay._errors import CheckpointError
from nbreplay._storage.folders import make_folder, refuse_others

_EXPECTED = "an empty folder, or one that holds only a checkpoint"


def _is_debris_or_data(name: str) -> bool:
    return name == DRAFT or DATA_NAME.fullmatch(name) is not None


def _check_ours(folder: Folder) -> None:
    refuse_others(folder.path, lambda name: name == MANIFEST or _is_debris_or_data(name), _EXPECTED)
    if MANIFEST in (names := folder.names()):
        try:
            index.read_manifest(folder)
        except manifest.NewerFormatError:
            raise
        except CheckpointError:
            # A damaged manifest of ours may be replaced. Our data files show that it is one.
            if not any(map(DATA_NAME.fullmatch, names)):
                refuse_others(folder.path, _is_debris_or_data, _EXPECTED)


def _sweep(folder: Folder) -> None:
    """Removes what the manifest does not list. A damaged one may yet be mended, so it keeps all."""
    listed = set()
    if MANIFEST in (names := folder.names()):
        try:
            listed = set(map(data_name, index.listed_files(folder, index.read_manifest(folder))))
        except CheckpointError:
            listed = set(names) - {DRAFT}
    for name in filter(_is_debris_or_data, set(names) - listed):
        (folder.path / name).unlink(missing_ok=True)


def _earlier_chunks(folder: Folder) -> np.ndarray:
    try:
        sections = index.read_index(folder, index.read_manifest(folder))
    except CheckpointError:
        return np.empty(0, index.CHUNK)
    return np.concatenate([sections.pop(index.UNUSED)[:0], *sections.values()])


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


def commit(path: Path, said: dict[str, Any], tables: Mapping[str, Table], meter: Meter) -> None:
    made = [folder for folder in (path, *path.parents) if not folder.exists()]
    make_folder(path)
    with (folder := Folder(path)).locked(shared=False):
        _check_ours(folder)
        _sweep(folder)
        try:
            threads = thread_count(sum(table.nbytes for table in tables.values()))
            placed = Writer(folder, _earlier_chunks(folder), meter).write(tables, threads)
            with folder.create(DRAFT) as file:
                file.write(manifest.sealed(said | placed))
            for synced in (path, *(new.parent for new in made)):
                _sync(synced)
        except BaseException:
            with contextlib.suppress(OSError):
                _sweep(folder)
            raise
        os.replace(path / DRAFT, path / MANIFEST)
        _sync(path)  # Else a power cut might bring back the old manifest, without its files.
        with contextlib.suppress(OSError):  # The checkpoint is saved, and the next save sweeps too.
            _sweep(folder)
