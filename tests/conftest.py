import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numba
import pytest
from hypothesis import HealthCheck, settings

# Interpreted kernels are a hundred times slower, so that lane tries fewer examples.
_EXAMPLES = int(os.environ.get("NBREPLAY_EXAMPLES", 15 if numba.config.DISABLE_JIT else 150))

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=_EXAMPLES,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as pool:
        yield pool
    sys.setswitchinterval(interval)


def pytest_collection_modifyitems(config, items):
    other_lane = "compiled" if numba.config.DISABLE_JIT else "interpreted"
    config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker(other_lane)])
    items[:] = [item for item in items if not item.get_closest_marker(other_lane)]
