"""`grad`, `vmap` and their kin on tensors: each traces a function, and has a pass rewrite that."""
