"""Rewrites from a graph to a graph."""
