"""Guards, caches, allocation and launch."""
