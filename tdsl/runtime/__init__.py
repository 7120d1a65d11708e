"""Guarding, caching, allocating and launching: from a call in Python to running machine code."""
