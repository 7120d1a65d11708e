"""The floor of the language: tensors, numbers, and running a function on them."""
