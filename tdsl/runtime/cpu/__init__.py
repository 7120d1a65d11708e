"""Running programs on this machine's cores."""
