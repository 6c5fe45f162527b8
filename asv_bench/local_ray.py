"""The one way in which tests and benchmarks start Ray: on loopback, asking nothing of the network.

By default Ray binds the machine's own address, and asks cloud metadata addresses where it is.
"""

import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this makes the address loopback.
    "RAY_ENABLE_AUTO_CONNECT": "0",  # Else a stray call would start Ray with its defaults.
}


@contextlib.contextmanager
def local_ray() -> Iterator[Any]:
    """Yields the module `ray`, once in a process. Afterwards its processes are gone."""
    if "ray" in sys.modules:
        raise RuntimeError("Ray is already imported, and it reads these settings only once")
    on_sigterm, on_error = signal.getsignal(signal.SIGTERM), sys.excepthook  # Ray replaces them.
    with tempfile.TemporaryDirectory() as home:
        # Given a cluster's configuration, Ray does not ask which cloud it is on.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        paths = os.pathsep.join(map(os.path.abspath, sys.path))  # Workers import what we can.
        with mock.patch.dict(os.environ, _SETTINGS, HOME=home, PYTHONPATH=paths, RAY_TMPDIR=home):
            import ray

            try:
                ray.init(
                    address="local",  # Never a cluster that is already running.
                    _node_ip_address="127.0.0.1",
                    include_dashboard=False,
                    num_cpus=2,
                    object_store_memory=200 << 20,
                )
                yield ray
            finally:
                ray.shutdown(wait_for_processes=True)  # None may outlive its HOME.
                signal.signal(signal.SIGTERM, on_sigterm)
                sys.excepthook = on_error
