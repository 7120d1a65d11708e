"""Arrays from outside. Each is an input of the program, read and updated where it lies."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tdsl.ir.dtypes import FROM_NUMPY
from tdsl.ir.errors import WriteError
from tdsl.ir.graph.nodes import Argument
from tdsl.ir.records import record
from tdsl.lang.numpy import known
from tdsl.lang.state.script import Path
from tdsl.lang.tracer.context import MOST_AXES, located, outermost
from tdsl.lang.tracer.tensor import Tensor

if TYPE_CHECKING:
    from tdsl.lang.state.outside import Outside

_OVERLAP_EFFORT: Any = 100_000  # deciding overlap is NP-hard; past this, assume the worst


class Retrace(BaseException):
    """The op has learned that it must load something in another way."""


@record(eq=False)
class Input:
    node: Argument
    tensor: Tensor
    value: Any
    path: Path

    @property
    def is_written(self) -> bool:
        return self.tensor.node is not self.node


def contents(value: Any) -> tuple[Any, ...]:
    array = np.asarray(value)
    held = array.tolist() if array.dtype.hasobject else array.tobytes()
    return type(value), array.dtype, array.shape, held


def overlap(first: Any, second: Any) -> bool:
    are_arrays = isinstance(first, np.ndarray) and isinstance(second, np.ndarray)
    return are_arrays and bool(np.may_share_memory(first, second, max_work=_OVERLAP_EFFORT))


def _any_overlap(arrays: Sequence[Any], pairs: Sequence[tuple[int, int]]) -> bool:
    return any(overlap(arrays[first], arrays[second]) for first, second in pairs)


def _place(view: Any) -> tuple[Any, ...]:
    return view.dtype, view.flags.writeable, *known.place_of(view)


class Arrays:
    def __init__(self, outside: Outside) -> None:
        self.outside = outside
        self.inputs: dict[Any, Input] = {}
        self.places: dict[int, tuple[Tensor, Path]] = {}  # of all that were loaded, by their id

    def load(self, value: Any, path: Path) -> Any:
        """What the function sees of an array, a NumPy scalar or whatever converts to them."""
        outside, script = self.outside, self.outside.script
        is_array = isinstance(value, np.ndarray)
        if is_array and path.origin != "argument":
            if (dtype := value.dtype.newbyteorder("=")) not in FROM_NUMPY:
                return self._as_constant(value, path)
            is_frozen = not value.flags.writeable and value.flags.owndata and dtype == value.dtype
            if is_frozen and not outside.guards.has_changed(path, id(value), "identity"):
                outside.guards.identity(value, path)
                script.guard(f"{path.text}.flags.writeable", path.name)
                with outermost():
                    return self._placed(known.adopt(value), path)
        if (
            is_array
            and path.name in outside.memory.shared
            and (root := known.root_of(value)) is not value
        ):
            return self._as_view(value, root, path)
        is_fixed = path.origin == "captured" and not outside.guards.has_changed(
            path, value.shape, "shape"
        )
        node = outside.inputs.array(value, path.name, is_fixed=is_fixed)
        script.leaves.append(path.text)
        with outermost():
            tensor = Tensor(node)
        tensor.is_argument = True
        if not node.shape:
            tensor.is_array = lambda: self._is_array(value, path)
        self.inputs[node] = Input(node, tensor, value, path)
        for axis, extent in enumerate(node.shape):
            shape = (
                f"{path.text}.shape"
                if hasattr(value, "shape")
                else script.call(np.shape, path.text)
            )
            if extent.op == "symbol":
                script.symbols.setdefault(extent, f"{shape}[{axis}]")
        return tensor if path.origin == "made" else self._placed(tensor, path)

    def _placed(self, tensor: Any, path: Path) -> Any:
        self.places[id(tensor)] = tensor, path
        return tensor

    def _is_array(self, value: Any, path: Path) -> bool:
        """A NumPy scalar and a 0-d array share a variant, until the difference matters."""
        self.outside.guards.kind(value, path)
        return not isinstance(value, np.generic)

    def _as_constant(self, value: Any, path: Path) -> Any:
        """Kernels cannot read its dtype, but NumPy may make something of it while tracing."""
        self._guard_contents(value, path)
        copy = value.copy("K")
        copy.flags.writeable = False
        return self._placed(copy, path)

    def _as_view(self, value: Any, root: Any, path: Path) -> Tensor:
        """Views that overlap become views of one input, so that each sees the other's writes."""
        script, name = self.outside.script, f"the base of {path.name}"
        place = script.call(_place, path.text)
        script.guard(f"{place} != {script.constant(_place(value))}", path.name)
        whole = self.outside.load(
            root, Path(script.call(known.root_of, path.text), name, "attribute")
        )
        view: Tensor = self._placed(known.view_like(value, whole), path)
        return view

    def _guard_contents(self, value: Any, path: Path) -> None:
        script = self.outside.script
        now, then = script.call(contents, path.text), script.constant(contents(value))
        script.guard(f"{now} != {then}", f"the contents of {path.name}, which the trace needed,")

    def is_readable(self, node: Argument) -> bool:
        """Whether a trace may depend on its contents, which those of the op's data it may not."""
        found = self.inputs[node]
        if found.path.origin != "argument":
            return hasattr(found.value, "__array__")
        is_short_list = isinstance(found.value, list) and len(found.value) <= MOST_AXES
        return is_short_list or isinstance(found.value, np.generic)

    def read(self, node: Argument) -> np.ndarray[Any, Any]:
        """Its contents now. Later calls must have the same."""
        found = self.inputs[node]
        self._guard_contents(found.value, found.path)
        return np.array(found.value, node.dtype.numpy)

    def steady_contents(self, node: Any) -> np.ndarray[Any, Any] | None:
        """Those of an input that is not an argument, until they have been seen to change."""
        found = self.inputs.get(node)
        if not found or found.path.origin in ("argument", "made") or not self.is_readable(node):
            return None
        digest = hash(contents(found.value))
        return (
            None
            if self.outside.guards.has_changed(found.path, digest, "contents")
            else self.read(node)
        )

    def unchanged(self, tensor: Tensor) -> Input | None:
        """The input that `tensor` is, if the script can hand it to NumPy as it lies."""
        found = self.inputs.get(tensor.node) if tensor.is_argument else None
        return found if found and isinstance(found.value, np.ndarray | np.generic) else None

    def check_attribute(self, tensor: Tensor, name: str) -> None:
        """A list of numbers, or another library's array, that is used as what it really is."""
        found = self.inputs.get(tensor.origin) if tensor.is_argument else None
        if (
            found
            and hasattr(type(found.value), name)
            and (isinstance(found.value, list) or found.path.origin == "attribute")
        ):
            self._load_as_object(found)

    def _load_as_object(self, found: Input) -> None:
        if not isinstance(found.value, np.ndarray | np.generic):
            self.outside.memory.objects.add(found.path.name)
            raise Retrace

    def are_identical(self, first: Tensor, second: Tensor) -> bool:
        """Arguments are separate tensors even when they are one array."""
        pair = [self.inputs.get(x.origin) if x.is_argument else None for x in (first, second)]
        if first is second or not (pair[0] and pair[1]):
            return first is second
        is_same, (left, right) = pair[0].value is pair[1].value, (pair[0].path, pair[1].path)
        test = f"{left.text} {'is not' if is_same else 'is'} {right.text}"
        self.outside.script.guard(test, f"{left.name} is {right.name}")
        return is_same

    def updated(self) -> list[Input]:
        """The inputs to write back. None of them may overlap another input."""
        script = self.outside.script
        inputs = [each for each in self.inputs.values() if each.path.origin != "made"]
        written = [each for each in inputs if each.is_written]
        for each in written:
            if isinstance(each.value, list):
                self._load_as_object(each)
        # Two arguments that overlap are the caller's mistake, which the launcher reports.
        pairs = [
            (inputs.index(first), inputs.index(second))
            for first, second in itertools.product(written, inputs)
            if first is not second
            and not {first.path.text, second.path.text} <= {*script.parameters}
        ]
        for first, second in ((inputs[a], inputs[b]) for a, b in pairs):
            if overlap(first.value, second.value):
                self._share(first, second)
        if pairs:
            arrays = f"[{', '.join(each.path.text for each in inputs)}]"
            script.is_shared = script.call(_any_overlap, arrays, script.constant(tuple(pairs)))
        return written

    def _share(self, written: Input, other: Input) -> None:
        names, shared = {written.path.name, other.path.name}, self.outside.memory.shared
        root = known.root_of(written.value)
        is_one_block = all(known.lies_in(each.value, root) for each in (written, other))
        if is_one_block and not names <= shared:
            shared |= names
            raise Retrace
        raise located(
            WriteError(
                f"the op updates {written.path.name}, which shares memory with {other.path.name}; "
                "make one of them a copy, or take both views inside the op"
            )
        )
