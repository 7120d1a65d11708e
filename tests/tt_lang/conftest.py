import pytest

from tests.tt_lang.harness import Simulator


@pytest.fixture(scope="package")
def simulator(tmp_path_factory):
    started = Simulator(tmp_path_factory.mktemp("exported"))
    yield started
    started.close()
