"""Benchmarks and demonstrations. Run each with `python -m benchmarks.<name>`."""
