import os
import tempfile

from hypothesis import HealthCheck, settings

from tdsl import pipeline

pipeline.verify_graphs = True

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
