"""The end of a script: making the values that the function leaves behind, and storing them."""

from __future__ import annotations

import collections
import copy
from collections.abc import Sequence
from types import MethodType
from typing import TYPE_CHECKING, Any

import numpy as np

from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import substitute
from tdsl.ir.expr.expression import ZERO, Expr
from tdsl.ir.graph.nodes import axes_of
from tdsl.lang.control.lists import GrowingList, unmarked
from tdsl.lang.control.mixed import MixedScalar
from tdsl.lang.numpy import known
from tdsl.lang.state import ownership
from tdsl.lang.state.draws import Source
from tdsl.lang.state.functions import Module
from tdsl.lang.state.libraries import LibraryCallable, fingerprint
from tdsl.lang.state.stand_ins import ClassStandIn, Method, is_stand_in, real_class, state_of
from tdsl.lang.tracer.context import needs_value
from tdsl.lang.tracer.primitives import as_dtype, as_tensor
from tdsl.lang.tracer.symbolic import Symbolic, SymbolicComplex, is_number, number
from tdsl.lang.tracer.tensor import Tensor
from tdsl.lang.tracer.tracing import Slot

if TYPE_CHECKING:
    from tdsl.lang.state.outside import Outside

_FILLED_BY = {list: "extend", collections.deque: "extend", set: "update", dict: "update"}


def _item(result: Any) -> Any:
    return (result if hasattr(result, "item") else np.asarray(result)).item()


def _strided(parent: Any, starts: Any, steps: Any, shape: Any, is_writeable: bool) -> Any:
    """The view whose position along each axis of `parent` is `start + steps @ position`."""
    corner = parent[(*[slice(start, None) for start in starts], ...)]
    strides = [
        sum(n * stride for n, stride in zip(row, parent.strides, strict=True)) for row in steps
    ]
    return np.lib.stride_tricks.as_strided(corner, shape, strides, writeable=is_writeable)


def _emptied(container: Any) -> Any:
    empty = copy.copy(container)
    empty.clear()
    return empty


class Replay:
    """`results` start with those that the function returns, which are what `out=` fills."""

    def __init__(self, outside: Outside, returned: Any) -> None:
        self.outside, self.script = outside, outside.script
        self.results: list[Tensor] = []
        self._spelled: dict[int, tuple[Any, str]] = {}
        self._stored: dict[str, Tensor] = {}  # by the register that is to hold each
        self._returned: dict[int, str] = {}  # the first result that each tensor is
        self._mixed: dict[int, MixedScalar] = {}  # by the position of the result
        self.structure = self._outline(returned)
        self.returned_count = len(self.results)
        stores = [line for journal in list(outside.journals) for line in journal.replay(self.spell)]
        self.has_stores, self._in_state = bool(stores), {*self._stored}
        text = self._return(self.structure)
        later, self.script.epilogue = self.script.epilogue, []
        self._define_stored()
        self.script.epilogue += later + stores
        if not (self.script.is_empty and self._is_bare(self.structure)):
            self.script.returned = text

    def _outline(self, value: Any) -> Any:
        """The tuples, lists and dicts that are returned, with a Slot for each array and number."""
        if type(unmarked(value)) is GrowingList or (
            type(value) in (list, dict) and self._is_stored(value)
        ):
            return _Kept(value)
        if type(value) is dict:
            return {key: self._outline(item) for key, item in value.items()}
        if type(value) is list or (isinstance(value, tuple) and not is_stand_in(value)):
            items = [self._outline(item) for item in value]
            return value._make(items) if hasattr(value, "_make") else type(value)(items)
        if type(value) is MixedScalar:
            slot = _Mixed(self._outline(value.leaves[0]).position)
            self._mixed[slot.position] = value
            return slot
        if isinstance(value, Tensor | np.ndarray | np.generic) and type(value) is not np.str_:
            self._returned.setdefault(id(value), f"results[{len(self.results)}]")
            return self._result(as_tensor(value))
        if is_number(value) and (type(value) is not int or abs(value) < 1 << 63):
            return _Number(self._result(as_tensor(value, as_dtype(value.__class__))).position)
        return value if value is None or type(value) is str else _Kept(value)

    def _is_stored(self, container: Any) -> bool:
        journals = [j for j in self.outside.journals if hasattr(j, "changes")]
        return any(container is each for j in journals for each in j.changes().values())

    def _result(self, tensor: Tensor) -> Slot:
        self.results.append(tensor)
        return Slot(len(self.results) - 1)

    @staticmethod
    def _is_bare(structure: Any) -> bool:
        items = structure if type(structure) is tuple else [structure]
        return structure is None or all(type(each) is Slot for each in items)

    def _return(self, value: Any) -> str:
        if type(value) is _Mixed:
            return self.spell(self._mixed[value.position])
        if isinstance(value, Slot):
            result = f"results[{value.position}]"
            return self.script.call(_item, result) if type(value) is _Number else result
        if type(value) is dict:
            items = [f"{self.spell(key)}: {self._return(item)}" for key, item in value.items()]
            return f"{{{', '.join(items)}}}"
        if isinstance(value, tuple | list):
            return self._sequence(value, [self._return(item) for item in value])
        return self.spell(value.value if type(value) is _Kept else value, is_returned=True)

    def _sequence(self, like: Any, items: Sequence[str]) -> str:
        text = "".join(f"{item}, " for item in items)
        if type(like) in (tuple, list):
            return f"({text})" if type(like) is tuple else f"[{text}]"
        return self.script.call(tuple.__new__, self.script.constant(type(like)), f"({text})")

    def spell(self, value: Any, is_returned: bool = False) -> str:
        """How the script makes `value` after the launch. One object is made once."""
        script, value = self.script, unmarked(value)
        if id(value) in self._spelled:
            return self._spelled[id(value)][1]
        if type(value) is GrowingList:
            items = value.spelled(self.spell, lambda x: f"results[{self._result(x).position}]")
            return self._remembered(script.after(items), value)
        if type(value) is MixedScalar:
            cases = [(value.value_in(case), number(flag)) for case, flag in value.flags]
            texts = [f"{self.spell(each)} if {self.spell(flag)}" for each, flag in cases[:-1]]
            return f"({' else '.join([*texts, self.spell(cases[-1][0])])})"
        if id(value) in self.outside.arrays.places:
            if is_returned and isinstance(value, Tensor):  # a result never aliases an input
                return self._remembered(self._held(Tensor(value.node), value), None)
            return self.outside.arrays.places[id(value)][1].text
        if isinstance(value, Tensor):
            return self._remembered(self._held(value, value), value)
        if type(value) is SymbolicComplex:
            return f"complex({self.spell(value.real)}, {self.spell(value.imag)})"
        if type(value) is Symbolic:
            text = script.expression(value.expr)
            tensor = None if text else as_tensor(value, as_dtype(value.__class__))
            return text or script.call(_item, f"results[{self._result(tensor).position}]")  # type: ignore[arg-type]
        if type(value) in (ClassStandIn, LibraryCallable, Module):
            return script.constant(real_class(value))
        if type(value) is Source:
            return value._path.text
        if is_stand_in(value) and (state := state_of(value)).path:
            return str(state.path.text)
        if isinstance(value, tuple):
            return self._sequence(value, [self.spell(item, is_returned) for item in value])
        if type(value) is Method:
            return f"{self.spell(value.__self__)}.{value.__name__}"
        if type(value) is MethodType:
            return script.call(MethodType, self.spell(value.__func__), self.spell(value.__self__))
        if type(value) is slice:
            return f"slice{self.spell((value.start, value.stop, value.step))}"
        if type(value) is str and any(text in value for text in ownership.current().placeholders):
            raise ownership.refusal(
                f"the text {value!r} needs the data of a tensor, which is not known while tracing; "
                "return the value, and make text of it outside the op"
            )
        if not is_stand_in(value) and ownership.is_immutable(value):
            return script.constant(value)
        return self._made(value, is_returned)

    def _remembered(self, text: str, value: Any) -> str:
        if value is not None:
            self._spelled[id(value)] = value, text
        return text

    def _held(self, tensor: Tensor, like: Tensor) -> str:
        tensor.is_array = not like.is_scalar
        self._stored[register := f"t{len(self._stored)}"] = tensor
        return register

    def _made(self, value: Any, is_returned: bool) -> str:
        """An object that the function made. It is made empty first, since it may hold itself."""
        script, kind = self.script, value.__class__
        base = next((each for each in _FILLED_BY if issubclass(kind, each)), None)
        if is_stand_in(value) and base is None:
            fields, empty = (
                state_of(value).fields(),
                script.call(kind.__new__, script.constant(kind)),
            )
        elif base is not None:
            like = _emptied(value if not is_stand_in(value) else {})
            factory = getattr(like, "default_factory", None)
            if factory is not None and not ownership.is_immutable(factory):
                raise self._refusal(factory)
            fields, empty = (
                getattr(value, "__dict__", {}),
                script.call(copy.copy, script.constant(like)),
            )
        elif ownership.is_namespace(kind) and hasattr(value, "__dict__"):
            fields, empty = vars(value), script.call(kind.__new__, script.constant(kind))
        elif not callable(value) and fingerprint(value) is not None:
            return self._remembered(
                script.after(script.call(copy.deepcopy, script.constant(value))), value
            )
        else:
            raise self._refusal(value)
        register = self._remembered(script.after(empty), value)
        for name, field in fields.items():
            item = self.spell(field, is_returned)
            script.epilogue.append(script.call(object.__setattr__, register, repr(name), item))
        if base is not None:
            items = self.spell(tuple(value.items() if base is dict else value), is_returned)
            fill = getattr(
                collections.OrderedDict if isinstance(value, collections.OrderedDict) else base,
                _FILLED_BY[base],
            )
            script.epilogue.append(script.call(fill, register, items))
        return register

    def _refusal(self, value: Any) -> Exception:
        return ownership.refusal(
            f"a {value.__class__.__name__} that the op made cannot be made again after each call, "
            "so it cannot be returned or stored; keep arrays and numbers, in tuples, lists, dicts "
            "or objects of your own classes"
        )

    def _define_stored(self) -> None:
        """A view that is kept stays a view, if what it shares memory with is kept too."""
        bases = {register: self._base(tensor) for register, tensor in self._stored.items()}
        uses = collections.Counter(map(id, bases.values()))
        texts = {key: path.text for key, (_, path) in self.outside.arrays.places.items()}

        def text_of(tensor: Tensor) -> str:
            if id(tensor) not in texts:
                if tensor.link is not None:
                    texts[id(tensor)] = self._view(tensor, text_of(tensor.link.parent))
                else:
                    texts[id(tensor)] = self._one_of_several(tensor, texts)
            return texts[id(tensor)]

        for register, tensor in self._stored.items():
            is_shared = id(bases[register]) in texts or uses[id(bases[register])] > 1
            is_shared |= register in self._in_state and bool(tensor._aliases)
            text = text_of(tensor) if is_shared else self._whole(tensor)
            self.script.epilogue.append(f"{register} = {text}")

    def _one_of_several(self, tensor: Tensor, texts: dict[int, str]) -> str:
        """After a loop or a branch, it may be one of the arrays that `texts` has."""
        text, inputs = self._whole(tensor), self.outside.arrays.inputs.values()
        for alias in (each for each in tensor._aliases if id(each.other) in texts):
            if alias.condition is not None:
                is_same = self.spell(number(alias.condition))
                text = self.script.after(f"{texts[id(alias.other)]} if {is_same} else {text}")
            elif any(each.tensor is alias.other and each.is_written for each in inputs):
                raise needs_value(
                    alias.site,
                    f"after the loop or branch at {alias.site.place}, an array that is kept may be "
                    "a view of one that the op updates; keep a copy() of it",
                )
        return text

    def _base(self, tensor: Tensor) -> Tensor:
        known.make_ordinary(tensor)
        while tensor.link is not None and tensor.settle():
            tensor = tensor.link.parent
        return tensor

    def _whole(self, tensor: Tensor) -> str:
        text = self._returned.get(id(tensor)) or f"results[{self._result(tensor).position}]"
        is_0d = not tensor.extents and not tensor.is_scalar
        return self.script.after(self.script.call(np.array, text)) if is_0d else text

    def _view(self, view: Tensor, parent: str) -> str:
        assert view.link is not None
        script, axes, indices = self.script, axes_of(view.extents), view.link.indices

        def numbers(exprs: Sequence[Expr | None]) -> str:
            texts = [None if each is None else script.expression(each) for each in exprs]
            if None in texts:
                raise ownership.refusal(
                    "this view cannot be kept beyond the op; keep a copy() of it"
                )
            return f"[{', '.join(map(str, texts))}]"

        if view.link.name in ("real", "imag"):
            return script.after(f"{parent}.{view.link.name}")
        if view.link.name == "bitcast":
            return script.after(f"{parent}.view({script.constant(view.dtype)})")
        if view.link.name == "reshape":
            return script.after(f"{parent}.reshape({numbers(view.extents)})")
        starts = numbers([substitute(each, dict.fromkeys(axes, ZERO)) for each in indices])
        rows = [[ZERO if a is ZERO else index.coefficient(i, a) for i in indices] for a in axes]
        steps, is_writeable = f"[{', '.join(map(numbers, rows))}]", str(not view.read_only)
        return script.after(
            script.call(_strided, parent, starts, steps, numbers(view.extents), is_writeable)
        )


class _Number(Slot):
    """A result that the function had as a Python number."""


class _Mixed(Slot):
    """A result whose type depends on the path taken."""


class _Kept:
    """A returned value that is an object, and not a part of the results' nesting."""

    def __init__(self, value: Any) -> None:
        self.value = value
