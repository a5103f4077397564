import gc
import os
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from ipusim import ops
from ipusim.ops.registry import OPERATORS
from support import effort

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

# Compiling makes many small objects and few cycles, and a worker holds all of ONNX's test cases.
gc.set_threshold(50_000, 20, 100)

# Workers take whole files, so that each starts its Ray or browser once. These take longest, and so go first.
LONGEST = ("test_node_cases", "test_cluster", "test_real_models", "test_private_ray", "test_rules", "test_sampling")


@pytest.fixture
def register():
    """`ops.operator`, for the length of one test. A sweep would send any that stayed to its actors."""
    with mock.patch.dict(OPERATORS):
        yield ops.operator


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the slowest tests")


def pytest_configure(config):
    effort.is_thorough = config.getoption("thorough")
    config.addinivalue_line(
        "markers", "thorough: a slow test whose code quicker ones also reach; it runs only with --thorough"
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not effort.is_thorough:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("thorough")])
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]
    items.sort(key=lambda item: LONGEST.index(item.path.stem) if item.path.stem in LONGEST else len(LONGEST))
