"""The array language: tracing a Python function into a graph."""
