"""Locks between processes, which the system lifts when their holder dies."""

import contextlib
import errno
import sys

if sys.platform != "win32":
    import fcntl

_NO_LOCKS = (errno.EBADF, errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def lock(descriptor: int, *, shared: bool = False, wait: bool = True) -> bool:
    """Returns False if another holds it. Where the file system has no locks, it does nothing."""
    if sys.platform != "win32":
        kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        try:
            fcntl.flock(descriptor, kind if wait else kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
    return True


def unlock(descriptor: int) -> None:
    """Closing would not do, as a forked child may hold a copy of the descriptor."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
