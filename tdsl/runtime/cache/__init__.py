"""Compiled variants, in memory and on disk."""
