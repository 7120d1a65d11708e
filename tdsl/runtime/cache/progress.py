"""A progress bar for a compile that takes long enough to be wondered about."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tdsl.pipeline import STAGES, Compilation

QUIET_SECONDS = 1.0


@contextmanager
def shown(compilation: Compilation) -> Iterator[None]:
    """Draws on a terminal only, and erases itself. A thread does it, so LLVM cannot stall it."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield
        return
    finished = threading.Event()
    thread = threading.Thread(target=_draw, args=(compilation, finished), daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _draw(compilation: Compilation, finished: threading.Event) -> None:
    if finished.wait(QUIET_SECONDS):
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

    title = TextColumn("tdsl is compiling {task.description}", markup=False)
    columns = SpinnerColumn(), title, BarColumn(), "{task.fields[stage]}"
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(compilation.graph.name, total=len(STAGES), stage="")
        while not finished.is_set():
            done = min(compilation.passes_done, len(STAGES) - 1)
            bar.update(task, completed=done, stage=STAGES[done])
            finished.wait(0.1)
