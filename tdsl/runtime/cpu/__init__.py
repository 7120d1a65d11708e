"""Running programs on the host's threads."""
