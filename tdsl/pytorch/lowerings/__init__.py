"""ATen operators in terms of the public ops. Importing a module fills the table."""

from tdsl.pytorch.lowerings import (  # noqa: F401
    elementwise,
    indexing,
    layers,
    movement,
    reductions,
    windows,
    writes,
)
