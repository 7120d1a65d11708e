"""ATen operators in terms of the public ops. Importing a module fills the table."""

from tdsl.pytorch.lowerings import (  # noqa: F401
    complex_numbers,
    elementwise,
    indexing,
    layers,
    movement,
    reductions,
    routines,
    windows,
    writes,
)
