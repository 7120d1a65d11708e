from contextlib import nullcontext

import pytest

import tdsl
from tests.gpu.conftest import emulated_driver
from tests.runtime.drivers import Drivers
from tests.trust.fences import no_disk_cache


@pytest.fixture(autouse=True)
def no_stored_variants(monkeypatch, request):
    """These tests count compiles, and many of them trace the same little graphs."""
    if "uses_disk" not in request.fixturenames:
        monkeypatch.setattr("tdsl.runtime.cache.binary.stored", lambda key: iter(()))


@pytest.fixture
def uses_disk(monkeypatch, tmp_path):
    monkeypatch.setenv("TDSL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def threads():
    before = tdsl.get_num_threads()
    yield tdsl.set_num_threads
    tdsl.set_num_threads(before)


@pytest.fixture
def on_cpu(monkeypatch):
    with no_disk_cache():
        yield Drivers("cpu", monkeypatch)


@pytest.fixture(params=["cpu", "cuda"])
def drivers(request, monkeypatch):
    with no_disk_cache(), emulated_driver() if request.param == "cuda" else nullcontext():
        yield Drivers(request.param, monkeypatch)
