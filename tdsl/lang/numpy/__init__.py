"""NumPy's functions, written over the graph's primitives."""
