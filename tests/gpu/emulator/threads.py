"""Running a kernel: every instruction acts on all the threads that have reached it."""

from functools import cache

import numpy as np

from tests.gpu.emulator.arithmetic import TYPES, U32, U64, meaning
from tests.gpu.emulator.memory import Fault
from tests.gpu.emulator.parsing import COLLECTIVE

WARP = 32
_BLOCKS_AT_ONCE = 32
_REGISTERS = {"p": TYPES["pred"], "rs": TYPES["u16"], "r": U32, "rd": U64, "SP": U64, "SPL": U64}
_ALL = slice(None)


def launch(memory, functions, symbols, name, blocks, threads, shared_bytes, arguments):
    """`arguments` has the bytes of each parameter."""
    begun = memory.tick()
    for first in range(0, blocks, _BLOCKS_AT_ONCE):
        numbers = range(first, min(first + _BLOCKS_AT_ONCE, blocks))
        batch = _Batch(memory, functions, symbols, numbers, threads, shared_bytes, begun)
        given = [np.tile(np.frombuffer(each, np.uint8), (batch.count, 1)) for each in arguments]
        try:
            with np.errstate(all="ignore"):
                _Frame(batch, functions[name], np.arange(batch.count), given).run()
        finally:
            memory.free(batch.shared)


class _Batch:
    """Some of a launch's blocks, which run side by side."""

    def __init__(self, memory, functions, symbols, blocks, threads, shared_bytes, begun):
        self.memory, self.functions, self.symbols = memory, functions, symbols
        self.blocks, self.threads, self.count = blocks, threads, len(blocks) * threads
        self.shared_bytes, self.pitch = shared_bytes, -(-shared_bytes // 256) * 256
        self.shared = memory.allocate(self.pitch * len(blocks))
        self.begun, self.started = begun, memory.tick()
        self.last_barrier = np.full(len(blocks), self.started)


@cache
def _register_type(name):
    return _REGISTERS[name[1:].rstrip("0123456789")]


@cache
def _literal(text, dtype):
    number = int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0)
    if dtype.kind == "b":
        return np.bool_(number)
    return np.array(number % (1 << 8 * dtype.itemsize), f"u{dtype.itemsize}").view(dtype)[()]


class _Frame:
    """One call of a function, by some of a batch's threads."""

    def __init__(self, batch, function, members, arguments):
        self.batch, self.function, self.members = batch, function, members
        self.count = len(members)
        self.block = members // batch.threads
        self.thread = members + batch.blocks.start * batch.threads
        self.parameters = dict(zip(dict(function.parameters), arguments, strict=True))
        self.registers = {
            "%tid.x": (members % batch.threads).astype(U32),
            "%ctaid.x": (self.block + batch.blocks.start).astype(U32),
        }
        self.active, self.size = _ALL, self.count
        self.local = np.zeros((self.count, function.local_bytes), np.uint8)

    def run(self):
        """Threads that part ways go on in the order of the code, and so meet again."""
        function, ready, waiting = self.function, {0: [np.arange(self.count)]}, {}
        while ready or waiting:
            is_released = not ready
            queue = waiting if is_released else ready
            position = min(queue, key=function.ranks.__getitem__)
            group = np.sort(np.concatenate(queue.pop(position)))
            self.active, self.size = _ALL if len(group) == self.count else group, len(group)
            while True:
                instruction = name, _, operands, guard = function.code[position]
                if name in COLLECTIVE and not is_released and (ready or waiting):
                    waiting.setdefault(position, []).append(group)
                    break
                if name == "ret":
                    break
                if name == "bra":
                    taken = self.get(guard[0], TYPES["pred"]) == guard[1] if guard else True
                    sides = (group[taken], group[~taken]) if guard else (group, ())
                    for target, side in zip(
                        (function.labels[operands[0]], position + 1), sides, strict=True
                    ):
                        if len(side):
                            ready.setdefault(target, []).append(side)
                    break
                assert guard is None, instruction
                self._execute(*instruction[:3])
                position, is_released = position + 1, False
                if position in ready:
                    ready[position].append(group)
                    break
        return self.parameters.get("func_retval0")

    def get(self, operand, dtype):
        if operand[0] == "%":
            if operand not in self.registers:  # LLVM leaves unset what is never used
                self.registers[operand] = np.full(self.count, 0x7B, _register_type(operand))
            value = self.registers[operand][self.active]
            return (
                value if value.itemsize == dtype.itemsize else value.astype(f"u{dtype.itemsize}")
            ).view(dtype)
        if operand[0] not in "-0123456789":
            operand = str(self.batch.symbols.get(operand, 0))  # shared and local memory start at 0
        return np.full(self.size, _literal(operand, dtype))

    def set(self, name, value):
        if name == "_":
            return
        dtype = _register_type(name)
        if value.itemsize != dtype.itemsize:  # signed integers are extended with their sign
            value = (value if value.dtype.kind == "i" else value.view(f"u{value.itemsize}")).astype(
                dtype
            )
        value = value.view(dtype)
        if self.active is _ALL:
            self.registers[name] = value.copy()
        else:
            if name not in self.registers:
                self.registers[name] = np.full(self.count, 0x7B, dtype)
            self.registers[name][self.active] = value

    def _execute(self, name, parts, operands):
        if "cc" in parts or name in ("addc", "subc"):
            self._with_carry(name, parts, *operands)
        elif name == "mov" and tuple in map(type, operands):
            self._pack(TYPES[parts[0]], *operands)
        elif special := getattr(self, f"_do_{name}", None):
            special(parts, *operands)
        else:
            function, types = meaning(name, parts)
            self.set(operands[0], function(*map(self.get, operands[1:], types)))

    def _pack(self, dtype, target, source):
        pieces = target if isinstance(target, tuple) else source
        piece = np.dtype(f"u{dtype.itemsize // len(pieces)}")
        if pieces is source:
            self.set(
                target, np.stack([self.get(each, piece) for each in source], 1).view(dtype)[:, 0]
            )
            return
        whole = np.ascontiguousarray(self.get(source, dtype)).view(piece).reshape(self.size, -1)
        for name, value in zip(target, whole.T, strict=True):
            if name[0] == "%":
                self.set(name, value)

    def _with_carry(self, name, parts, target, *sources):
        dtype = TYPES["u" + parts[-1][1:]]
        a, b = (self.get(each, dtype) for each in sources)
        carry = self.get("%p0", TYPES["pred"]) if name[-1] == "c" else np.zeros(self.size, bool)
        if name.startswith("add"):
            result = a + b + carry
            carry = np.where(carry, result <= a, result < a)
        else:
            result, carry = a - b - carry, np.where(carry, a <= b, a < b)
        self.set(target, result)
        self.set("%p0", carry)  # LLVM numbers its own registers from 1

    def _do_cvta(self, parts, target, source):
        assert "local" not in parts, "generic addresses of local memory are not emulated"
        value = self.get(source, U64)
        if "shared" in parts:
            value = value - self._shared() if "to" in parts else value + self._shared()
        self.set(target, value)

    def _shared(self):
        return (self.batch.shared + self.block[self.active] * self.batch.pitch).astype(U64)

    def _address(self, operand):
        base, _, offset = operand[1:-1].partition("+")
        return self.get(base, U64) + _literal(offset or "0", U64)

    def _move(self, parts, operand, dtype, count, values=None):
        """A load or a store of `count` elements in each thread."""
        batch, size = self.batch, count * dtype.itemsize
        if "param" in parts or "local" in parts:
            rows = np.arange(self.count)[self.active, None]
            if "local" in parts:
                held, start = self.local, self._address(operand).astype(int)[:, None]
            else:
                name, _, offset = operand[1:-1].partition("+")
                held = self.parameters.setdefault(name, np.zeros((self.count, 64), np.uint8))
                start = int(offset or 0)
            if values is None:
                return np.ascontiguousarray(held[rows, start + np.arange(size)]).view(dtype).T
            held[rows, start + np.arange(size)] = np.stack(values, 1).view(np.uint8)
            return None
        addresses, begun = self._address(operand), batch.begun
        if "shared" in parts:
            if addresses.max() > batch.shared_bytes - size:
                raise Fault("an access is outside the block's shared memory")
            addresses, begun = addresses + self._shared(), batch.started
        mine, since = self.thread[self.active], batch.last_barrier[self.block[self.active]]

        def is_ordered(others, times):
            if (times < begun).all():
                return True
            synchronized = (others // batch.threads == mine // batch.threads) & (times < since)
            return "nc" not in parts and ((times < begun) | (others == mine) | synchronized).all()

        return batch.memory.access(addresses, dtype, count, mine, is_ordered, values)

    def _do_ld(self, parts, targets, address):
        targets = targets if isinstance(targets, tuple) else (targets,)
        values = self._move(parts, address, TYPES[parts[-1]], len(targets))
        for name, value in zip(targets, values, strict=True):
            self.set(name, value)

    def _do_st(self, parts, address, sources):
        sources, dtype = sources if isinstance(sources, tuple) else (sources,), TYPES[parts[-1]]
        self._move(parts, address, dtype, len(sources), [self.get(each, dtype) for each in sources])

    def _do_atom(self, parts, target, address, old, new):
        """Only a compare and swap, with every thread at one address. The first goes first."""
        assert "cas" in parts
        (where,), expected, values = (
            set(self._address(address)),
            self.get(old, U64),
            self.get(new, U64),
        )
        word, seen = self.batch.memory.span(int(where), 8).view(U64), np.empty(self.size, U64)
        for thread in range(self.size):
            seen[thread] = word[0]
            if word[0] == expected[thread]:
                word[0] = values[thread]
        self.set(target, seen)

    def _do_call(self, parts, results, name, arguments):
        given = [self.parameters[each][self.active] for each in arguments]
        value = _Frame(
            self.batch, self.batch.functions[name], self.members[self.active], given
        ).run()
        self.parameters.setdefault(results[0], np.zeros((self.count, 64), np.uint8))[
            self.active
        ] = value

    def _together(self, size, what):
        members = self.members[self.active]
        if (
            self.size % size
            or (members[size - 1 :: size] != members[::size] // size * size + size - 1).any()
            or (members[::size] % size).any()
        ):
            raise Fault(f"only some threads reach {what}")

    def _do_bar(self, parts, number):
        self._together(self.batch.threads, "a barrier")
        self.batch.last_barrier[self.block[self.active]] = self.batch.memory.tick()

    def _do_shfl(self, parts, target, value, source, clamp, mask):
        assert (parts, clamp, mask) == (("sync", "idx", "b32"), "31", "-1")
        self._together(WARP, "a shuffle")
        value, source = (self.get(each, U32).reshape(-1, WARP) for each in (value, source))
        self.set(target, np.take_along_axis(value, (source % WARP).astype(int), 1).ravel())

    def _do_ldmatrix(self, parts, targets, address):
        """Threads 8j to 8j + 7 give the rows of matrix j, and each thread gets a pair of each."""
        self._together(WARP, "ldmatrix")
        matrices = self._move(parts, address, TYPES["u16"], 8).T.reshape(-1, 4, 8, 8)
        matrices = matrices.swapaxes(2, 3) if "trans" in parts else matrices
        for number, name in enumerate(targets):
            self.set(name, np.ascontiguousarray(matrices[:, number]).view(U32).ravel())

    def _do_mma(self, parts, targets, left, right, sums):
        """Thread t holds row t // 4 of each 8 by 8 block of A and C, and that column of B."""
        assert parts[2:5] == ("m16n8k16", "row", "col")
        self._together(WARP, "mma")

        def block(name):
            pairs = np.ascontiguousarray(self.get(name, U32)).view(TYPES[parts[-2]])
            return pairs.astype(np.float64).reshape(-1, 8, 8)

        a0, a1, a2, a3 = map(block, left)
        product = np.block([[a0, a2], [a1, a3]]) @ np.block(list(map(block, right))).swapaxes(1, 2)
        before = [self.get(each, TYPES["f32"]) for each in sums]
        for number, name in enumerate(targets):
            added = product[:, number // 2 * 8 :][:, :8, number % 2 :: 2].ravel()
            exact = before[number] + added
            # Cards are reported to truncate here.
            near = exact.astype(np.float32)
            is_over = np.abs(near) > np.abs(exact)
            self.set(name, np.where(is_over, np.nextafter(near, np.float32(0)), near))
