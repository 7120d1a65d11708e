"""A small structured notation for LLVM IR in which every value is one 64-bit word.

The native runtime is written in it, because users have no C compiler. A function under `@native`
is run once, to write its IR: `with when(...)` is its `if`, `for ... in count(...)` its loop.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeAlias

Value: TypeAlias = "Word | int"


class _Writer:
    """The module being written. Callers hold the compile lock."""

    def __init__(self, triple: str) -> None:
        self.triple = triple
        self.declarations: dict[str, None] = {}
        self.functions: list[Native] = []  # those that something refers to
        self.stack: list[str] = []
        self.lines: list[str] = []
        self.names = 0

    def fresh(self) -> str:
        self.names += 1
        return f"v{self.names}"

    def value(self, instruction: str) -> str:
        name = f"%{self.fresh()}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def jump(self, instruction: str, next_label: str | None = None) -> None:
        self.lines += [instruction, f"{next_label or self.fresh()}:"]


_writer = _Writer("")


def _arithmetic(op: str, swap: bool = False) -> Callable[[Word, Value], Word]:
    def method(self: Word, other: Value) -> Word:
        left, right = (other, self) if swap else (self, other)
        return Word(_writer.value(f"{op} i64 {left}, {right}"))

    return method


def _comparison(op: str) -> Callable[[Word, Any], Any]:
    def method(self: Word, other: Value) -> Word:
        holds = _writer.value(f"icmp {op} i64 {self}, {other}")
        return Word(_writer.value(f"zext i1 {holds} to i64"))

    return method


class Word:
    """A signed integer or an address; `word[n]` is the nth word there. Comparisons give 0 or 1."""

    def __init__(self, text: str) -> None:
        self.text = text

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", True)
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", True)
    __mul__, __rmul__ = _arithmetic("mul"), _arithmetic("mul", True)
    __floordiv__ = _arithmetic("udiv")  # of numbers that are not negative
    __and__, __or__ = _arithmetic("and"), _arithmetic("or")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    __eq__, __ne__ = _comparison("eq"), _comparison("ne")
    __lt__, __le__ = _comparison("slt"), _comparison("sle")
    __gt__, __ge__ = _comparison("sgt"), _comparison("sge")

    def __str__(self) -> str:
        return self.text

    def __bool__(self) -> NoReturn:
        raise TypeError("a word has no value until the code runs; use `when`")

    def _pointer(self) -> str:
        return _writer.value(f"inttoptr i64 {self} to ptr")

    def _at(self, index: Value) -> str:
        return _writer.value(f"getelementptr i64, ptr {self._pointer()}, i64 {index}")

    def __getitem__(self, index: Value) -> Word:
        return Word(_writer.value(f"load i64, ptr {self._at(index)}"))

    def __setitem__(self, index: Value, value: Value) -> None:
        _writer.lines.append(f"store i64 {value}, ptr {self._at(index)}")

    def load_narrow(self, bits: int) -> Word:
        narrow = _writer.value(f"load i{bits}, ptr {self._pointer()}")
        return Word(_writer.value(f"sext i{bits} {narrow} to i64"))

    def load_atomic(self) -> Word:
        return Word(_writer.value(f"load atomic i64, ptr {self._pointer()} seq_cst, align 8"))

    def atomic(self, op: str, value: Value) -> Word:
        """Apply "add", "xchg", ... to the word at this address, and give what it held."""
        return Word(_writer.value(f"atomicrmw {op} ptr {self._pointer()}, i64 {value} seq_cst"))

    def replace_atomic(self, old: Value, new: Value) -> Word:
        """Whether the word at this address was `old`, in which case it is now `new`."""
        operands = f"ptr {self._pointer()}, i64 {old}, i64 {new}"
        pair = _writer.value(f"cmpxchg {operands} seq_cst seq_cst")
        replaced = _writer.value(f"extractvalue {{i64, i1}} {pair}, 1")
        return Word(_writer.value(f"zext i1 {replaced} to i64"))

    def __call__(self, *arguments: Value) -> Word:
        return _call(self._pointer(), arguments, "i64")


def _call(callee: str, arguments: tuple[Value, ...], returns: str) -> Word:
    result = _writer.value(f"call {returns} {callee}({', '.join(f'i64 {a}' for a in arguments)})")
    return Word(result if returns == "i64" else _writer.value(f"sext {returns} {result} to i64"))


class Record:
    """A structure of words at an address. A subclass lists its fields as annotations."""

    _offsets: dict[str, int]
    SIZE: int

    def __init_subclass__(cls, size: int = 0) -> None:
        cls._offsets = {name: 8 * n for n, name in enumerate(inspect.get_annotations(cls))}
        cls.SIZE = size or 8 * len(cls._offsets)

    def __init__(self, address: Word, index: Value = 0) -> None:
        is_first = isinstance(index, int) and not index
        self.__dict__["address"] = address if is_first else address + index * self.SIZE

    @classmethod
    def pack(cls, **values: int) -> list[int]:
        """The words of one record, for a table that Python makes. Fields left out are 0."""
        assert values.keys() <= cls._offsets.keys()
        return [values.get(name, 0) for name in cls._offsets]

    @classmethod
    def offset(cls, field: str) -> int:
        return cls._offsets[field]

    @classmethod
    def index(cls, field: str) -> int:
        return cls._offsets[field] // 8

    def address_of(self, field: str) -> Word:
        return self.address + self._offsets[field]

    def __getattr__(self, field: str) -> Word:
        return self.address[self.index(field)]

    def set(self, **values: Value) -> None:
        for field, value in values.items():
            setattr(self, field, value)

    def __setattr__(self, field: str, value: Value) -> None:
        self.address[self.index(field)] = value


class Variable:
    """A word on the stack."""

    def __init__(self, initial: Value) -> None:
        self.address = stack_words(1)
        self.value = initial

    @property
    def value(self) -> Word:
        return self.address[0]

    @value.setter
    def value(self, value: Value) -> None:
        self.address[0] = value


def stack_words(number: int) -> Word:
    name = f"%{_writer.fresh()}"
    _writer.stack.append(f"{name} = alloca [{number} x i64], align 8")
    return Word(_writer.value(f"ptrtoint ptr {name} to i64"))


def static_bytes(name: str, size: int) -> Word:
    """The address of memory that starts as zeros and lasts as long as the process."""
    _writer.declarations[f"@{name} = global [{size} x i8] zeroinitializer, align 128"] = None
    return Word(f"ptrtoint (ptr @{name} to i64)")


def outside_address(name: str) -> Word:
    """The address of something that is supplied by name when the code is loaded.

    It is read from a word, because for Windows LLVM assumes that all data is within 2 GB.
    """
    _writer.declarations[f"@{name} = external global i8"] = None
    _writer.declarations[f"@{name}.address = private constant ptr @{name}"] = None
    return Word(_writer.value(f"load volatile i64, ptr @{name}.address"))


def outside_call(name: str, arguments: tuple[Value, ...], returns: str) -> Word:
    """64-bit ABIs pass pointers and integers of every width alike, so all go as words."""
    parameters = ", ".join(["i64"] * len(arguments))
    _writer.declarations[f"declare {returns} @{name}({parameters})"] = None
    return _call(f"@{name}", arguments, returns)


def _truth(condition: Word) -> str:
    return _writer.value(f"icmp ne i64 {condition}, 0")


def select(condition: Word, if_true: Value, if_false: Value) -> Word:
    return Word(_writer.value(f"select i1 {_truth(condition)}, i64 {if_true}, i64 {if_false}"))


def least(left: Word, right: Value) -> Word:
    return select(left < right, left, right)


def greatest(left: Word, right: Value) -> Word:
    return select(left > right, left, right)


@contextmanager
def when(condition: Word) -> Iterator[None]:
    inside, after = _writer.fresh(), _writer.fresh()
    _writer.jump(f"br i1 {_truth(condition)}, label %{inside}, label %{after}", inside)
    yield
    _writer.jump(f"br label %{after}", after)


@contextmanager
def repeat() -> Iterator[Callable[[Word], None]]:
    """An endless loop. It yields `leave_if(condition)`."""
    top, after = _writer.fresh(), _writer.fresh()

    def leave_if(condition: Word) -> None:
        rest = _writer.fresh()
        _writer.jump(f"br i1 {_truth(condition)}, label %{after}, label %{rest}", rest)

    _writer.jump(f"br label %{top}", top)
    yield leave_if
    _writer.jump(f"br label %{top}", after)


def count(stop: Value, start: Value = 0) -> Iterator[Word]:
    counter = Variable(start)
    with repeat() as leave_if:
        position = counter.value
        leave_if(position >= stop)
        yield position
        counter.value = position + 1


def return_if(condition: Word, value: Value = 0) -> None:
    with when(condition):
        return_(value)


def return_(value: Value = 0) -> None:
    _writer.jump(f"ret i64 {value}")


def pause() -> None:
    """Tell the processor that this loop is waiting for another thread."""
    if _writer.triple.startswith("x86"):
        _writer.lines.append("call void @llvm.x86.sse2.pause()")
    else:
        _writer.lines.append("call void @llvm.aarch64.isb(i32 15)")


def float_mode() -> Word:
    """The thread's rounding mode, and whether it flushes denormals."""
    if not _writer.triple.startswith("x86"):
        return Word(_writer.value("call i64 @llvm.aarch64.get.fpcr()"))
    register = stack_words(1)
    _writer.lines.append(f"call void @llvm.x86.sse.stmxcsr(ptr {register._pointer()})")
    return register.load_narrow(32) & ~0x3F  # without the flags of what has happened


def set_float_mode(mode: Word) -> None:
    if _writer.triple.startswith("x86"):
        _writer.lines.append(
            f"call void @llvm.x86.sse.ldmxcsr(ptr {Variable(mode).address._pointer()})"
        )
    else:
        _writer.lines.append(f"call void @llvm.aarch64.set.fpcr(i64 {mode})")


class Native:
    """A function from words to a word, which is 0 unless the body returns another."""

    def __init__(self, body: Callable[..., Value | None]) -> None:
        self.body, self.name = body, f"tdsl_{body.__name__}"

    def _symbol(self) -> str:
        if self not in _writer.functions:
            _writer.functions.append(self)
        return f"@{self.name}"

    @property
    def address(self) -> Word:
        return Word(f"ptrtoint (ptr {self._symbol()} to i64)")

    def __call__(self, *arguments: Value) -> Word:
        assert len(arguments) == self.body.__code__.co_argcount
        return _call(self._symbol(), arguments, "i64")

    def _definition(self) -> str:
        _writer.stack, _writer.lines = [], []
        code = self.body.__code__
        parameters = [Word(f"%{name}") for name in code.co_varnames[: code.co_argcount]]
        result = self.body(*parameters)
        head = f"define i64 @{self.name}({', '.join(f'i64 {p}' for p in parameters)}) nounwind {{"
        tail = f"ret i64 {0 if result is None else result}"
        return "\n".join([head, *_writer.stack, *_writer.lines, tail, "}"])


native = Native


def module_text(roots: list[Native], triple: str) -> str:
    """The LLVM module of `roots` and everything that they use."""
    global _writer
    _writer = _Writer(triple)
    _writer.functions += roots
    definitions = [function._definition() for function in _writer.functions]  # the list grows
    return "\n".join([*_writer.declarations, *definitions])
