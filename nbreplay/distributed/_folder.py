"""A sharded checkpoint: a manifest that names one ordinary checkpoint for each shard.

Each save gives every shard a new folder, and the manifest is replaced by one rename once they are
all on the disk. So a save that stops anywhere leaves every shard as of the same earlier save.
"""

import contextlib
import dataclasses
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nbreplay._buffer import checkpoints
from nbreplay._buffer.design import Design
from nbreplay._checkpoint import index, manifest
from nbreplay._checkpoint.commit import _BACKUP, _is_ours, mark_lost_manifest, replace_manifest
from nbreplay._checkpoint.files import DATA_NAME, DRAFT, MANIFEST, Folder
from nbreplay._checkpoint.manifest import ForeignError, NewerFormatError, member, whole
from nbreplay._checkpoint.progress import Meter
from nbreplay._checkpoint.reader import Reader
from nbreplay._errors import CheckpointError, MissingCheckpointError
from nbreplay._schema.nesting import Schema
from nbreplay._storage.folders import _LITTER, make_folder, refuse_others
from nbreplay._storage.memory import Memory
from nbreplay.distributed._arguments import check_shardable
from nbreplay.distributed._layout import Layout

FORMAT, FORMAT_VERSION = manifest.SHARDED_FORMAT, 1

_SHARD_NAME = re.compile(r"nbreplay-([0-9]{6,18})\.shard-[0-9]{1,7}")
_EXPECTED = "an empty folder, or one that holds only a sharded checkpoint"
_SAME_IN_ALL_SHARDS = ("view", "selector", "fields", "compress")


class Saved(NamedTuple):
    design: Design  # Its view's callables are placeholders.
    schema: Schema
    folders: list[Path]


def _shard_folders(path: Path, save: int, shards: int) -> list[Path]:
    return [path / f"nbreplay-{save:06}.shard-{shard}" for shard in range(shards)]


def _listed_folders(folder: Folder, said: dict[str, Any]) -> list[Path]:
    with index.believing(folder):
        return _shard_folders(folder.path, whole(said, "save"), len(member(said, "shards", list)))


def _read_manifest(folder: Folder) -> dict[str, Any]:
    text, where = index.manifest_text(folder), folder.where(MANIFEST)
    return manifest.unsealed(text, where, FORMAT, FORMAT_VERSION)


def _is_unfinished(names: list[str]) -> bool:
    """Whether no save has finished. Data with no draft has lost its manifest."""
    has_data = any(_SHARD_NAME.fullmatch(name) or DATA_NAME.fullmatch(name) for name in names)
    return MANIFEST not in names and (DRAFT in names or not has_data)


def _refuse(folder: Folder, name: str) -> None:
    raise FileExistsError(
        f"path: expected {_EXPECTED}, but {folder.path} holds {name!r}. Nothing was changed"
    )


def _check_ours(folder: Folder) -> None:
    for name in (names := folder.names()):
        entry = folder.path / name
        if _SHARD_NAME.fullmatch(name) and entry.is_dir() and not entry.is_symlink():
            refuse_others(entry, _is_ours, _EXPECTED)
        elif not _LITTER.fullmatch(name) and not (
            (name in (MANIFEST, DRAFT) or _BACKUP.fullmatch(name)) and entry.is_file()
        ):
            _refuse(folder, name)
    if MANIFEST in names:
        try:
            _read_manifest(folder)
        except NewerFormatError:
            raise
        except CheckpointError as error:
            # A damaged manifest of ours may be replaced. The shards' folders show that it is one.
            if isinstance(error, ForeignError) or not any(map(_SHARD_NAME.fullmatch, names)):
                _refuse(folder, MANIFEST)


def _sweep(folder: Folder) -> list[Path]:
    """Removes the debris of saves, and returns the folders that the manifest lists.

    Where the manifest is damaged or lost, no folder is debris.
    """
    names, listed = folder.names(), []
    debris = {folder.path / name for name in names if _SHARD_NAME.fullmatch(name)}
    if not _is_unfinished(names):
        try:
            debris -= set(listed := _listed_folders(folder, _read_manifest(folder)))
        except CheckpointError:
            debris.clear()
    for path in debris:
        shutil.rmtree(path, ignore_errors=True)  # The next save tries again.
    (folder.path / DRAFT).unlink(missing_ok=True)
    return listed


def check_visible(folder: Path) -> None:
    if not folder.is_dir():
        raise OSError(f"path: a shard's node cannot see {folder}. Use a file system that all share")


def link_files(earlier: Path, folder: Path) -> None:
    """Starts a new folder as a twin of the earlier one, so that a save writes only what changed.

    No save changes a file, so the two can share them. Without links, all is written again.
    """
    with contextlib.suppress(OSError, CheckpointError):
        index.read_manifest(Folder(earlier))
        for name in (*filter(DATA_NAME.fullmatch, os.listdir(earlier)), MANIFEST):
            os.link(earlier / name, folder / name)


def commit(
    path: Path,
    design: Design,
    rng_state: int,
    shards: int,
    save_shards: Callable[[list[Path], list[Path | None]], None],
) -> None:
    """`save_shards` takes each shard's new folder, and its earlier one or None."""
    made = make_folder(path)
    with (folder := Folder(path)).locked(shared=False):
        _check_ours(folder)
        if not _is_unfinished(folder.names()):
            mark_lost_manifest(folder)
        # Past the debris too, where a shard that outlived its coordinator may still be writing.
        taken = [int(found[1]) for found in map(_SHARD_NAME.fullmatch, folder.names()) if found]
        folders = _shard_folders(path, save := max(taken, default=0) + 1, shards)
        earlier: list[Path | None] = [*_sweep(folder), *[None] * shards]

        def write() -> bytes:
            for new in folders:
                new.mkdir()
            save_shards(folders, earlier[:shards])
            said = {
                "capacity": design.capacity,
                "streams": design.streams,
                "rng": f"{rng_state:016x}",
                "save": save,
                "shards": [index.read_manifest(Folder(new))["sha256"] for new in folders],
            }
            return manifest.sealed(said, FORMAT, FORMAT_VERSION)

        replace_manifest(folder, made, write, _sweep)


def _saved(folder: Folder) -> Saved:
    said = _read_manifest(folder)
    paths, manifests = _listed_folders(folder, said), []
    for path, checksum in zip(paths, said["shards"], strict=True):
        manifests.append(index.read_manifest(own := Folder(path)))
        if manifests[-1]["sha256"] != checksum:
            raise CheckpointError(
                f"{own.where(MANIFEST)} is not the one that {folder.where(MANIFEST)} lists"
            )
    with index.believing(folder):
        if not 1 <= len(paths) <= (streams := whole(said, "streams")):
            raise ValueError("it does not have from 1 to `streams` shards")
        if not 0 <= (rng_state := int(member(said, "rng", str), 16)) < 2**64:
            raise ValueError("rng is not a 64-bit number")
    design, schema = checkpoints._saved_design(Reader(Folder(paths[0]), Meter()), Memory())
    with index.believing(folder):
        capacity = whole(said, "capacity")
        design = dataclasses.replace(
            design, capacity=capacity, streams=streams, rng_state=rng_state
        )
        check_shardable(design)
        if schema is None:
            raise ValueError("its shards have no fields")
        for shard, block in enumerate(Layout(streams, len(paths)).blocks):
            expected = {key: manifests[0][key] for key in _SAME_IN_ALL_SHARDS}
            expected |= {"streams": block.size, "capacity": block.size * design.rows}
            if faults := [key for key in expected if manifests[shard].get(key) != expected[key]]:
                raise ValueError(f"shard {shard} has the wrong {faults[0]}")
    return Saved(design, schema, paths)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Saved]:
    """No save removes its folders meanwhile."""
    folder = Folder(path)
    if not path.exists():
        raise MissingCheckpointError(f"{folder.where(MANIFEST)} is missing, and so is its folder")
    if not path.is_dir():
        raise CheckpointError(f"{path} is not a folder, which a checkpoint is")
    with folder.locked(shared=True):
        if _is_unfinished(folder.names()):
            raise MissingCheckpointError(
                f"{folder.where(MANIFEST)} is missing: no save there has finished"
            )
        yield _saved(folder)
