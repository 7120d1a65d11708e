import logging
import os
import runpy
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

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
    monkeypatch.setenv("TDSL_CACHE_DIR", str(tmp_path / "cache"))  # examples count their compiles
    logger = logging.getLogger("tdsl")
    threads, level = tdsl.get_num_threads(), logger.level
    yield run
    tdsl.set_num_threads(threads)
    logger.setLevel(level)


@pytest.fixture
def run_script(tmp_path):
    """Run source in a new interpreter, and give what it printed."""

    def run(source, **variables):
        script = tmp_path / "script.py"
        script.write_text("import numpy as np\nimport tdsl\n" + textwrap.dedent(source))
        environment = os.environ | {"PYTHONPATH": str(Path(tdsl.__file__).parents[1])} | variables
        done = subprocess.run(
            [sys.executable, script], capture_output=True, text=True, env=environment, timeout=120
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
