"""The exceptions that nbreplay defines."""


class EmptyBufferError(ValueError):
    """There is nothing to sample."""

    __module__ = "nbreplay"

    _is_deserted = False  # Whether all who added have ended, for `prefetch`, which waits in slices.


class FullBufferError(ValueError):
    """Storing these steps would overwrite some that must be kept. None of them was stored."""

    __module__ = "nbreplay"


class CheckpointError(ValueError):
    """A checkpoint is damaged, or of a newer format. The message names the file."""

    __module__ = "nbreplay"


class MissingCheckpointError(CheckpointError, FileNotFoundError):
    """Nothing was ever saved there, which a program that resumes can tell from damage."""
