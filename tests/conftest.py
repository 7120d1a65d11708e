import logging
import os
import runpy
import tempfile

import pytest
from hypothesis import HealthCheck, settings

import tdsl
from tdsl import pipeline

pipeline.verify_passes = True

# Tests count compiles, so they must neither find nor fill the user's own cache.
_cache = tempfile.TemporaryDirectory(prefix="tdsl-tests-")
os.environ["TDSL_CACHE_DIR"] = _cache.name

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    """Runs a manual's code as a script in an empty folder, and undoes its settings."""

    def run(code):
        script = tmp_path / "example.py"
        script.write_text(code, "utf-8")
        runpy.run_path(str(script), run_name="manual")

    monkeypatch.chdir(tmp_path)
    logger = logging.getLogger("tdsl")
    threads, level = tdsl.get_num_threads(), logger.level
    yield run
    tdsl.set_num_threads(threads)
    logger.setLevel(level)
