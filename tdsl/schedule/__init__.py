"""Fusion, tiling and the split over cores: from a graph to loops. Only `split_work` is public."""

from tdsl.schedule.grid import split_work

__all__ = ["split_work"]
