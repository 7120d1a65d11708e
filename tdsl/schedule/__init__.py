"""Fusion, tiling and the split over cores: from a graph to loops."""
