"""The folder of one buffer's checkpoint, whose parts are data files."""

import os
from collections.abc import Mapping
from typing import Any

from nbreplay._checkpoint import index, manifest
from nbreplay._checkpoint.commit import CheckpointFolder
from nbreplay._checkpoint.files import DATA_NAME, data_name
from nbreplay._checkpoint.progress import Meter
from nbreplay._checkpoint.tables import Table
from nbreplay._checkpoint.workers import thread_count
from nbreplay._checkpoint.writer import Writer


class BufferFolder(CheckpointFolder):
    FORMAT = manifest.FORMAT, manifest.FORMAT_VERSION
    PART_NAME = DATA_NAME
    EXPECTED = "an empty folder, or one that holds only a checkpoint"

    def listed_parts(self, said: dict[str, Any]) -> list[str]:
        return list(map(data_name, index.listed_files(self, said)))

    def _is_part(self, entry: os.DirEntry[str]) -> bool:
        return entry.is_file()

    def _check_parts(self, said: dict[str, Any]) -> None:
        index.check_sizes(self, said)

    def _remove_part(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def save(self, said: dict[str, Any], tables: Mapping[str, Table], meter: Meter) -> None:
        threads = thread_count(sum(table.nbytes for table in tables.values()))
        with self._saving():
            self._commit(lambda: said | Writer(self, meter).write(tables, threads))
