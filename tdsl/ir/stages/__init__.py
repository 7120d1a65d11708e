"""Stages: each tensor that is worth storing, as a scalar expression over named axes."""
