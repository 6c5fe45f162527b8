"""The exceptions that nbreplay defines."""


class EmptyBufferError(ValueError):
    """There is nothing to sample."""

    __module__ = "nbreplay"
