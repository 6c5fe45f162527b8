"""A lock and a condition in shared memory, for threads and processes alike, on Linux.

The lock is a robust pthread mutex: it costs no system call while it is free, and whoever takes it
after its holder died is told so. Waits are on a futex, which a killed waiter cannot break.
"""

import ctypes
import errno
import functools
import itertools
import operator
import platform
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from nbreplay.kernels._pinned import address_of

LOCK_BYTES = 256

# 32-bit words, in a cache line of their own after the mutex.
_WORDS_AT = 128
_ALERTS, _WAKES, _HAS_WAITERS = range(3)
HOLDER_DIED, CLOSED = 1, 2  # Alerts.

_FUTEX_CALLS = dict(x86_64=202, aarch64=98, riscv64=98, loongarch64=98, ppc64le=221)
_FUTEX_WAIT, _FUTEX_WAKE, _EVERY_WAITER = 0, 1, 2**31 - 1
_SHARED = _ROBUST = _RECURSIVE = 1
_SPINS = 300  # About as long as a small batch takes, which is less than going to sleep does.
_SLEEP_SECONDS = 0.05  # Then Python looks for Ctrl-C.


def is_supported() -> bool:
    return sys.platform == "linux" and platform.machine() in _FUTEX_CALLS


@functools.cache
def _libc() -> Any:
    with_gil, without_gil = ctypes.PyDLL(None), ctypes.CDLL(None)
    unlock = with_gil["pthread_mutex_unlock"]
    # It is called as `__exit__`, whose arguments C ignores.
    unlock.argtypes, unlock.restype = [ctypes.c_void_p, *[ctypes.py_object] * 3], None
    futex = ctypes.c_long(_FUTEX_CALLS[platform.machine()])
    return SimpleNamespace(
        calls=with_gil,
        unlock=unlock,
        timed_lock=without_gil.pthread_mutex_timedlock,
        futex_with_gil=functools.partial(with_gil.syscall, futex),
        futex=functools.partial(without_gil.syscall, futex),
    )


def _timespec(seconds: float) -> Any:
    return (ctypes.c_long * 2)(int(seconds), int(seconds % 1 * 1e9))


class ProcessLock:
    """Re-entrant. `on_alert` is called with the lock held, until the alerts are cleared."""

    def __init__(self, memory: np.ndarray, is_new: bool) -> None:
        self._memory, self._mutex = memory, ctypes.c_void_p(address_of(memory))
        self._words = memory[_WORDS_AT:].view(np.uint32).data
        self._wakes = ctypes.c_void_p(address_of(memory) + _WORDS_AT + 4 * _WAKES)
        self._try_lock = functools.partial(_libc().calls.pthread_mutex_trylock, self._mutex)
        self._unlock = functools.partial(_libc().unlock, self._mutex)
        self._marks_as_consistent = map(
            _libc().calls.pthread_mutex_consistent, itertools.repeat(self._mutex)
        )
        self.on_alert: Callable[[], None] = lambda: None
        if is_new:
            calls, attributes = _libc().calls, ctypes.create_string_buffer(64)
            for status in (
                calls.pthread_mutexattr_init(attributes),
                calls.pthread_mutexattr_setpshared(attributes, _SHARED),
                calls.pthread_mutexattr_setrobust(attributes, _ROBUST),
                calls.pthread_mutexattr_settype(attributes, _RECURSIVE),
                calls.pthread_mutex_init(self._mutex, attributes),
            ):
                if status:
                    raise OSError(status, "this system cannot make a lock that survives a kill")

    @property
    def alerts(self) -> int:
        return self._words[_ALERTS]

    @alerts.setter
    def alerts(self, alerts: int) -> None:
        self._words[_ALERTS] = alerts

    def _contend(self, status: int) -> None:
        for _ in range(_SPINS):
            if status != errno.EBUSY:
                break
            status = self._try_lock()
        while status in (errno.EBUSY, errno.ETIMEDOUT):
            status = _libc().timed_lock(self._mutex, _timespec(time.time() + _SLEEP_SECONDS))
        if status == errno.EOWNERDEAD:
            self._words[_ALERTS] |= HOLDER_DIED
            _libc().calls.pthread_mutex_consistent(self._mutex)
        elif status:
            raise OSError(status, "the shared buffer's lock has failed")

    def __enter__(self) -> None:
        try:
            if status := self._try_lock():
                self._contend(status)
            if self._words[_ALERTS]:
                self.on_alert()
        except BaseException:
            # An interrupt may have come as the lock was taken. If it was not, these do nothing.
            # After a call, Python would run a second signal's handler; after a loop's step, not.
            for status in self._marks_as_consistent:
                if status == 0:
                    self._words[_ALERTS] |= HOLDER_DIED
                break
            self._unlock(None, None, None)
            raise

    # No Python code runs on the way, as Ctrl-C could stop that and leave the lock held.
    __exit__ = property(operator.attrgetter("_unlock"))

    def wait(self, seconds: float) -> None:
        """Lets go of one level of the lock meanwhile. After an error, that is not taken again."""
        self._words[_HAS_WAITERS], wakes = 1, ctypes.c_uint32(self._words[_WAKES])
        self._unlock(None, None, None)
        _libc().futex(self._wakes, _FUTEX_WAIT, wakes, _timespec(seconds))
        self.__enter__()

    def notify_all(self) -> None:
        if self._words[_HAS_WAITERS]:
            self._words[_WAKES] = (self._words[_WAKES] + 1) % 2**32
            _libc().futex_with_gil(self._wakes, _FUTEX_WAKE, _EVERY_WAITER)
            self._words[_HAS_WAITERS] = 0
