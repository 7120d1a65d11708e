"""Users' own operations: index notation and scalar functions."""
