"""The graph: tensors as immutable nodes."""
