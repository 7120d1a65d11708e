"""A tensor compiler for Python."""
