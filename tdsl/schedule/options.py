"""What a user may ask of the scheduler."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tdsl.ir.device import Device, as_grid, whole_number
from tdsl.ir.errors import ScheduleError
from tdsl.ir.graph.nodes import Graph, Node, Reindex, Scatter
from tdsl.ir.graph.operands import Arithmetic
from tdsl.ir.graph.regions import all_nodes

FIDELITIES = ("lofi", "hifi2", "hifi3", "hifi4")
_PER_KERNEL = ("grid", "block", "depth", "row_wise", "fidelity")


@dataclass(frozen=True)
class Schedule:
    """Overrides of the scheduler's choices, for `tdsl.op(schedule=...)`. None changes the answer.

    `block` is the (rows, columns) of the result that one unit of work covers. `cut_after` names
    library functions, such as "exp" or "matmul", whose results go to memory and end a kernel;
    `fuse=False` cuts after every function.

    The rest are for modeled devices. `grid` is the (x, y) cores to use. `depth` is how many
    elements of a reduced or streamed axis move at a time. With `row_wise`, work goes to the cores
    along each row instead of down each column. `fidelity` overrides the op's. `kernels` gives some
    kernels, by the names in the report, a Schedule of their own: `{"kernel2": Schedule(...)}`.
    """

    grid: tuple[int, int] | None = None
    block: tuple[int, int] | None = None
    depth: int | None = None
    row_wise: bool = False
    cut_after: Sequence[str] = ()
    fuse: bool = True
    fidelity: str | None = None
    kernels: Any = ()  # kept as pairs, so that a Schedule can be hashed

    def __post_init__(self) -> None:
        fields = vars(self)
        if self.grid is not None:
            fields["grid"] = as_grid(self.grid)
        if self.block is not None:
            if not isinstance(self.block, tuple | list) or len(self.block) != 2:
                raise ScheduleError(f"block must be a pair (rows, columns), not {self.block!r}")
            fields["block"] = tuple(whole_number(n, "each side of block") for n in self.block)
        if self.depth is not None:
            fields["depth"] = whole_number(self.depth, "depth")
        for name in ("row_wise", "fuse"):
            if not isinstance(fields[name], bool):
                raise ScheduleError(f"{name} must be True or False, not {fields[name]!r}")
        cuts = self.cut_after if isinstance(self.cut_after, tuple | list) else [self.cut_after]
        if not all(isinstance(each, str) for each in cuts):
            raise ScheduleError(f"cut_after takes the names of functions, not {cuts!r}")
        fields["cut_after"] = tuple(cuts)
        check_fidelity(self.fidelity)
        fields["kernels"] = _by_kernel(self.kernels)

    def for_kernel(self, name: str) -> Schedule:
        """This one, with what `kernels` sets for one of them."""
        own = dict(self.kernels).get(name, Schedule())
        chosen = {each: getattr(own, each) or getattr(self, each) for each in _PER_KERNEL}
        return replace(self, kernels=(), **chosen)


def check_fidelity(fidelity: object) -> None:
    if fidelity is not None and fidelity not in FIDELITIES:
        raise ScheduleError(f"fidelity must be one of {', '.join(FIDELITIES)}, not {fidelity!r}")


def _by_kernel(given: Any) -> tuple[tuple[str, Schedule], ...]:
    try:
        pairs = dict(given).items()
    except (TypeError, ValueError):
        pairs = {None: given}.items()
    for name, own in pairs:
        if not (isinstance(name, str) and isinstance(own, Schedule)):
            raise ScheduleError(
                f'kernels takes a Schedule for each name, as in {{"kernel0": ...}}, not {given!r}'
            )
        if own.cut_after or own.kernels or not own.fuse:
            raise ScheduleError(f"the Schedule for {name} can set only {', '.join(_PER_KERNEL)}")
    return tuple(sorted(pairs))


def refuse_options(schedule: Schedule, device: Device, *names: str, remedy: str = "") -> None:
    """Raise if the schedule sets any of the options `names`."""
    for name in names:
        if getattr(schedule, name):
            raise ScheduleError(
                f"a Schedule's {name} has no meaning on {device.name}; leave it out{remedy}"
            )


def cut_nodes(graph: Graph, schedule: Schedule) -> set[Node]:
    """The results of the calls that the schedule cuts after."""
    if schedule.fuse and not schedule.cut_after:
        return set()
    nodes = list(all_nodes(graph.nodes))
    functions = {node.source.function for node in nodes if node.source} - {""}
    if missing := [name for name in schedule.cut_after if name not in functions]:
        raise ScheduleError(
            f"{graph.name} has no {missing[0]!r} to cut after; it calls "
            + (", ".join(sorted(functions)) or "nothing")
        )
    chosen: set[Node] = set()
    for node in nodes:
        if not isinstance(node, Arithmetic | Reindex | Scatter) or node.source is None:
            continue
        # A view costs nothing, unless the same call computed what it views.
        viewed = node.inputs[0]
        is_view = isinstance(node, Reindex) and not (
            viewed in chosen and viewed.source is node.source
        )
        if node.source.function in schedule.cut_after or not (schedule.fuse or is_view):
            chosen.add(node)
    used_outside = (x for user in nodes for x in user.inputs if x.source is not user.source)
    return chosen.intersection(used_outside)
