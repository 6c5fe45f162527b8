"""The thread that samples ahead, and what it shares with the consumer."""

import atexit
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from nbreplay._errors import EmptyBufferError
from nbreplay._staging.bell import Bell, seconds_of
from nbreplay._staging.devices import Destination

_SLICE_SECONDS = 0.05  # Of a wait inside `sample`, which nothing here can cut short.
_RETRY_SECONDS = 0.01
_EXIT_SECONDS = 5.0

_NAMES = ("batch",)
_started: weakref.WeakSet["Feeder"] = weakref.WeakSet()


class Order:
    """What to sample. The thread holds it weakly, as a callable may lead back to the iterator."""

    def __init__(self, sample: Callable[..., Any], batch_size: Any, args: dict[str, Any]) -> None:
        self.sample, self.batch_size, self._args = sample, batch_size, args
        self._schedules = [(name, value) for name, value in args.items() if callable(value)]

    def next_args(self) -> dict[str, Any]:
        args = self._args.copy()
        for name, schedule in self._schedules:
            args[name] = schedule()
        return args


class Shortage(NamedTuple):
    """A call of `sample` that found too little."""

    started: float
    ended: float
    timeout: float  # How long the consumer is to wait; 0 where `sample` would not wait.
    message: str


class Feeder:
    def __init__(self, order: Order, depth: int, destination: Destination) -> None:
        self.parcels: deque[Any] = deque()
        self.failures: list[BaseException] = []  # At most one, which only one consumer can pop.
        self.shortage: Shortage | None = None
        self.demand, self.news, self._end = Bell(), Bell(), Bell()
        self.is_stopped = self.has_ended = False
        self._order, self._depth, self._destination = weakref.ref(order), depth, destination
        self._process = os.getpid()
        # A daemon, as Python joins other threads before `atexit` could stop them.
        self._thread = threading.Thread(target=self._run, name="nbreplay-prefetch", daemon=True)

    def start(self) -> None:
        _started.add(self)
        # Again each time, so that it runs before the exit hook of what is sampled, such as Ray's.
        atexit.unregister(_stop_all)
        atexit.register(_stop_all)
        self._thread.start()

    def stop(self) -> None:
        """Never blocks, so a finalizer may call it on any thread."""
        self.is_stopped = True
        self.parcels.clear()
        self.demand.ring()
        self.news.ring()

    def is_forked(self) -> bool:
        return os.getpid() != self._process

    def join(self, deadline: float) -> None:
        """Python 3.11 takes a thread for dead if Ctrl-C cuts its `join` or `is_alive`."""
        if self.is_forked() or self._thread.ident in (None, threading.get_ident()):
            return
        while not self.has_ended and (remaining := deadline - time.monotonic()) > 0:
            self._end.wait(remaining)
        self._thread.join(max(0, deadline - time.monotonic()))

    def _run(self) -> None:
        try:
            while not self.is_stopped:
                if len(self.parcels) < self._depth:
                    self._prepare()
                else:
                    self.demand.wait()
            self.parcels.clear()
        except BaseException as failure:
            self.failures.append(failure)
        finally:
            self.has_ended = True
            self._end.ring()
            self.news.ring()

    def _prepare(self) -> None:
        if (order := self._order()) is None:
            return self.stop()
        sample, batch_size, args = order.sample, order.batch_size, order.next_args()
        del order
        timeout = wait = 0.0
        if "timeout" in args:
            timeout = seconds_of(args["timeout"])
            args["timeout"] = wait = min(timeout, _SLICE_SECONDS)
        while not self.is_stopped:
            started = time.monotonic()
            try:
                batch = sample(batch_size, **args)
            except EmptyBufferError as error:
                ended = time.monotonic()
                # It gives up early on a batch that could never come, and so must the consumer.
                has_waited = ended - started >= wait / 2
                self.shortage = Shortage(started, ended, timeout if has_waited else 0, str(error))
                self.news.ring()
                if ended - started < _RETRY_SECONDS:
                    self.demand.wait(_RETRY_SECONDS)
            else:
                self.parcels.append(self._destination.send((batch,), _NAMES))
                return self.news.ring()


def _stop_all() -> None:
    """A thread that is still in native code as the interpreter ends can crash the process."""
    feeders, deadline = list(_started), time.monotonic() + _EXIT_SECONDS
    for feeder in feeders:
        feeder.stop()
    for feeder in feeders:
        feeder.join(deadline)
