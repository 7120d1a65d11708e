"""The journals as places, so that a compiled loop or branch carries what it writes outside."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tdsl.lang.control.places import UNBOUND, Again, DictOwner, Owner, Snapshot, cannot_carry
from tdsl.lang.state import ownership
from tdsl.lang.state.containers import Entries, Items
from tdsl.lang.state.functions import Cell
from tdsl.lang.state.script import MISSING, contents_of
from tdsl.lang.state.stand_ins import Instance, is_stand_in, state_of

if TYPE_CHECKING:
    from tdsl.lang.state.outside import Outside


class _EntriesOwner(DictOwner):
    def __init__(self, entries: Entries) -> None:
        super().__init__(entries.written, "")
        self._entries, self._removed = entries, dict(entries.removed)

    def initial(self, key: Any) -> Any:
        if key in self.saved or key in self._removed:
            return super().initial(key)
        original = self._entries.original(key)
        return UNBOUND if original is MISSING else original

    def describe(self, key: Any) -> str:
        return self._entries._name(key)

    def changes(self) -> dict[Any, Any]:
        for key in self._entries.removed.keys() - self._removed.keys():
            raise cannot_carry(f"it deletes {self.describe(key)}; do that outside it")
        return super().changes()

    def restore(self) -> None:
        super().restore()
        self._entries.removed = dict(self._removed)


class _ItemsOwner(Owner):
    """Its places hold the lists that are the journal, so that one that grows can be replaced."""

    def contents(self) -> dict[Any, Any]:
        return {"appended": self.value.appended, "_whole": self.value._whole}

    def describe(self, key: Any) -> str:
        return self.name

    def changes(self) -> dict[Any, Any]:
        if self.saved["_whole"] is None and self.value._whole is not None:
            raise Again(self.value.whole)
        return super().changes()


class Reach:
    """What `lang.control` needs to know of stand-ins and their journals."""

    def __init__(self, outside: Outside) -> None:
        self._outside = outside

    def count(self) -> int:
        return len(self._outside.journals)

    def _journals(self, first: int = 0) -> Iterator[Any]:
        """Those of objects that the function made are reached as any local object is."""
        return (each for each in self._outside.journals[first:] if each.path is not None)

    def enter_journals(self, snapshot: Snapshot) -> Iterator[tuple[Any, str]]:
        for journal in self._journals():
            if type(journal) is Cell:
                yield journal.copy, journal.path.name
            elif isinstance(journal, Items):
                yield from snapshot.add(_ItemsOwner(journal, journal.path.name))
            else:
                held = snapshot.add(_EntriesOwner(journal))
                yield from (each for each in held if not each[1].startswith("__"))

    def enter(self, value: Any, name: str, snapshot: Snapshot) -> list[tuple[Any, str]]:
        if not is_stand_in(value) or self.is_outside(value):
            return []
        # What `vars` gives of an object shares that object's entries.
        entries = getattr(state_of(value).contents, "entries", state_of(value).attributes)
        return [] if entries.path else snapshot.add(DictOwner(entries.written, name, "{}.{}"))

    def is_outside(self, value: Any) -> bool:
        return is_stand_in(value) and state_of(value).path is not None

    def undo_since(self, count: int) -> None:
        """Erase what has been written to the journals that are younger than a snapshot."""
        for journal in self._journals(count):
            if isinstance(journal, Items):
                journal.appended, journal._whole = [], None
            elif type(journal) is not Cell:
                for key in journal.changes():
                    del journal.written[key]
                journal.removed.clear()
            elif journal._loaded is not MISSING:
                journal.copy.cell_contents = journal._loaded
            elif contents_of(journal.copy, "") is not MISSING:
                del journal.copy.cell_contents

    def require_unwritten_since(self, count: int) -> None:
        for journal in self._journals(count):
            if isinstance(journal, Items):
                if (
                    type(journal.appended) is not list
                    or journal.appended
                    or journal._whole is not None
                ):
                    raise Again(lambda: None)
            elif type(journal) is Cell:
                if contents_of(journal.copy, "") is not journal._loaded:
                    raise Again(lambda: None)
            elif journal.removed or journal.changes():
                raise Again(lambda: None)

    def parts(self, value: Any) -> tuple[type, dict[Any, Any]] | None:
        """The class and the items of a stand-in for a list or a dict, or for the user's object."""
        if not is_stand_in(value):
            return None
        state = state_of(value)
        if state.kind in (list, dict):
            return state.kind, dict(enumerate(value) if state.kind is list else value.items())
        is_record = state.contents is None and ownership.is_namespace(state.kind)
        return (state.kind, state.fields()) if is_record else None

    def build(self, like: Any, fields: dict[Any, Any]) -> Any:
        if not is_stand_in(like):
            return None
        made = Instance(self._outside, state_of(like).kind, None, None)
        made.attributes.written.update(fields)
        return made.stand_in
