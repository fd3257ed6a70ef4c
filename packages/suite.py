"""The pytest plugin of all tests: which run on which device, what each starts from, and `--thorough`."""

import atexit
import gc
import os

import pytest
import torch
from hypothesis import settings

from devices import DEVICE, IS_SIMULATED

GC_THRESHOLD = 20_000
MOST_OBJECTS = 200_000

# Triton reads this when it is first imported, which the tests of any package may cause.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
# Else inductor builds and loads a probe for each set of vector instructions, in every process and cache.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also the repeats, and long runs of 100 steps")


def pytest_ignore_collect(collection_path, config):
    """Other versions of torch come without some libraries, so files with no tests for them stay unread."""
    is_selected = config.getoption("markexpr").startswith("version_sensitive")
    if is_selected and collection_path.match("test_*.py"):
        return b"version_sensitive" not in collection_path.read_bytes() or None
    return None


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        return suits_the_device(item) and (config.getoption("thorough") or not is_repeat(item))

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def suits_the_device(item):
    """The simulated device gets a run of its own, since torch cannot unload it for the other tests."""
    marks = {mark.name for mark in item.iter_markers()}
    if "simulated" in marks:
        return IS_SIMULATED
    if "accelerator" in marks:
        return DEVICE.type != "cpu"
    return "any_device" in marks or not IS_SIMULATED


def is_repeat(item):
    marker = item.get_closest_marker("repeat")
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return marker is not None and (not marker.kwargs or marker.kwargs["when"](**parameters))


def pytest_collection_finish():
    collect_less_garbage()


def collect_less_garbage():
    """Tracing makes objects so fast that searching the libraries for cycles takes an eighth of its time."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton reports leaks
    gc.set_threshold(GC_THRESHOLD)


@pytest.fixture(autouse=True, scope="module")
def _a_small_heap():
    """Earlier files leave modules and caches behind, and each test of memory searches all objects."""
    if len(gc.get_objects()) > MOST_OBJECTS:
        torch.compiler.reset()
        gc.collect()
        gc.freeze()


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture(autouse=IS_SIMULATED)
def _no_races():
    """Any test fails if its streams leave a copy unordered, even one whose data it never reads."""
    torch.sim.reset()
    yield
    assert torch.sim.counters.races == 0
