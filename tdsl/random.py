"""Random numbers from a seed and a position. They fuse, and run on every target."""

from tdsl import released as _released
from tdsl.lang.numpy.draws import integers, normal, uniform

__all__ = ["integers", "normal", "uniform"]

_released.publish(__name__)
