"""Running programs on an NVIDIA GPU."""
