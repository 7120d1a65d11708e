"""Differentiation and batching. They rewrite part of a graph while the rest is being traced."""
