"""These tests run on an emulated GPU, or with TDSL_TEST_GPU=1 on the real one."""

import os
from contextlib import contextmanager

import pytest

from tdsl.runtime.cuda import driver as cuda_driver
from tdsl.runtime.cuda import executor as cuda

ON_HARDWARE = os.environ.get("TDSL_TEST_GPU") == "1"
_unload = cuda_driver._unload


@contextmanager
def using(bindings):
    """Let the runtime start afresh with these bindings."""

    def forget():
        for each in (cuda_driver.driver, cuda_driver.common_architecture, cuda._assignment):
            each.cache_clear()

    def unload(card, *args):
        # A module may outlive its driver, and its made-up handles must not reach the next.
        if card in cuda_driver._gpus.values():
            _unload(card, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda_driver, "_unload", unload)
        patch.setattr(cuda_driver, "_bindings", lambda: bindings)
        patch.setattr(cuda_driver, "_gpus", {})
        forget()
        try:
            yield bindings
        finally:
            forget()


def emulated_driver(*args):
    pytest.importorskip("cuda.bindings", reason="NVIDIA has no wheels for this platform")
    from tests.gpu.emulator.driver import Driver

    return using(Driver(*args))


@pytest.fixture(scope="module")
def gpu():
    if ON_HARDWARE:
        cuda_driver.driver()  # with no card, fail and do not skip
        yield
    else:
        with emulated_driver():
            yield


@pytest.fixture
def driver():
    """An emulated driver of the test's own, whatever the machine has."""
    with emulated_driver() as fresh:
        yield fresh
