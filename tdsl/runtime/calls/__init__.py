"""From a call in Python to a flat row of leaves, and from results back to Python."""
