"""Loops: kernels as statements, and the driver that launches them."""
