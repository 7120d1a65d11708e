"""A GPU for tests: it runs the PTX itself, behind a stand-in for the driver's bindings.

It is stricter than a card. An access that is out of bounds or not aligned, a race between threads,
and a barrier or shuffle that some thread skips are all errors, and fresh memory holds junk.
"""
