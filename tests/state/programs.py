"""Programs with state. Each `main` yields what is to be compared, and the number after a program's
name is how many times its ops may compile in all."""

PROGRAMS = {}


def program(name, most_compiles, source):
    PROGRAMS[name] = most_compiles, source


program(
    "a simulation class",
    1,
    """
    import math
    def laplacian(u):
        return np.roll(u, 1) + np.roll(u, -1) - 2 * u
    class Heat:
        def __init__(self, n, alpha):
            self.u, self.alpha, self.t, self.steps = np.arange(float(n)), alpha, 0.0, 0
        @op
        def step(self, dt):
            self.u += self.alpha * dt * laplacian(self.u) + math.sin(self.t)
            self.t += dt
            self.steps += 1
    def main():
        for heat in Heat(5, 0.1), Heat(7, 0.3):
            for k in range(4):
                yield heat.step(0.1 * k + 0.1), heat
""",
)

program(
    "an optimizer with a dict of state",
    2,
    """
    @op
    def adam(params, grads, state, rate=0.1, b1=0.9, b2=0.999):
        state["t"] = state.get("t", 0) + 1
        for name, grad in grads.items():
            m, v = state.setdefault(name, (np.zeros_like(grad), np.zeros_like(grad)))
            m, v = state[name] = b1 * m + (1 - b1) * grad, b2 * v + (1 - b2) * grad**2
            step = m / (1 - b1 ** state["t"]) / (np.sqrt(v / (1 - b2 ** state["t"])) + 1e-8)
            params[name] = params[name] - rate * step
    def main():
        params, state = {"w": np.ones((2, 3)), "b": np.zeros(3)}, {}
        for k in range(6):
            adam(params, {n: p * 0.5 + k for n, p in params.items()}, state)
            yield params, state
""",
)

program(
    "dataclasses in and out",
    2,
    """
    import dataclasses
    SHIFT = 1.0
    @dataclasses.dataclass(frozen=True)
    class State:
        x: np.ndarray
        t: float = 0.0
        notes: list = dataclasses.field(default_factory=list)
        def __post_init__(self):
            self.notes.append(SHIFT)
        def __add__(self, other):
            return State(self.x + other.x + SHIFT, self.t)
    @op
    def step(state):
        after = dataclasses.replace(state + state, t=state.t + 1, notes=[])
        return after, dataclasses.asdict(State(state.x))
    def main():
        global SHIFT
        state = State(np.ones(3))
        for SHIFT in 1.0, 2.0, 3.0, 4.0:
            state, fields = step(state)
            yield state, fields
""",
)

program(
    "slots, properties and inheritance",
    3,
    """
    import functools
    class Base:
        __slots__ = ("_w", "extra")
        made = 0
        def __init__(self):
            self._w = np.ones(2)
            Base.made += 1
        @property
        def w(self):
            return self._w * 2
        @w.setter
        def w(self, value):
            self._w = value / 2
        def scale(self):
            return 3.0
        @classmethod
        def new(cls):
            return cls()
    class Derived(Base):
        def scale(self):
            return super().scale() + getattr(self, "extra", 0)
        @functools.cached_property
        def total(self):
            return self._w.sum()
        @op
        def step(self, x):
            self.w += x * self.scale() + self.total
            type(self).last = self.new()
            return isinstance(self, Base), type(self) is Derived, self.__class__.__name__
    def main():
        model = Derived()
        for k in range(5):
            yield model.step(np.ones(2)), model, Base.made, Derived.last
            if k == 2:
                model.extra = 1.5
""",
)

program(
    "globals and cells",
    2,
    """
    count, last = 0, None
    def counter():
        total = np.zeros(2)
        def add(x):
            nonlocal total
            total = total + x
            return total
        return add
    add = counter()
    @op
    def f(x):
        global count, last
        count += 1
        last = x * count
        return add(x)
    def main():
        for k in range(4):
            yield f(np.full(2, k + 0.5)), count, last, add(0)
""",
)

program(
    "a list that grows",
    2,
    """
    import collections
    @op
    def f(x, losses, recent, arrays):
        losses.append(x.sum())
        recent.append(x[0])
        arrays += [x * len(losses)]
        return x - losses[-1] if arrays else x
    def main():
        state = [], collections.deque(maxlen=2), []
        for k in range(6):
            yield f(np.full(3, float(k)), *state), state
""",
)

program(
    "a list of numbers that is used as a list",
    4,
    """
    @op
    def f(x, counts):
        counts[0] += 1
        counts.append(counts.pop(1) * 2)
        return x * counts[0]
    def main():
        counts = [1, 2, 3]
        for _ in range(3):
            yield f(np.ones(2), counts), counts
""",
)

program(
    "buffers that trade places",
    2,
    """
    class Wave:
        def __init__(self):
            self.now = self.before = np.arange(4.0)
        @op
        def step(self):
            after = 2 * self.now - self.before + 1
            self.before, self.now = self.now, after
            self.before *= 0.5
    def main():
        wave = Wave()
        for _ in range(4):
            yield wave.step(), wave
""",
)

program(
    "views that are kept",
    3,
    """
    class Grid:
        def __init__(self):
            self.cells = np.arange(12.0).reshape(3, 4)
            self.inner = self.cells[1:, 1:-1]
        @op
        def step(self):
            self.inner += 1
            self.cells *= 2
            self.edge = self.cells.T[::-1][0]
            return self.inner.sum()
    def main():
        grid = Grid()
        for _ in range(3):
            yield grid.step(), grid
            grid.edge[0] = -1
            yield grid
""",
)

program(
    "objects that come to be one, and cease to be",
    2,
    """
    import types
    @op
    def f(a, b):
        a.v = a.v + 1
        return b.v * (2 if a is b else 1)
    def main():
        p, q = types.SimpleNamespace(v=np.ones(2)), types.SimpleNamespace(v=np.ones(2))
        for pair in (p, q), (p, p), (q, p), (q, q):
            yield f(*pair), p, q
""",
)

program(
    "an argument that is also captured",
    2,
    """
    state = np.ones(2)
    @op
    def f(x):
        x += 1
        return x * state
    def main():
        for x in np.ones(2), state, np.ones(2), state:
            yield f(x), state
""",
)

program(
    "containers of other kinds",
    6,
    """
    import collections
    class Settings(dict):
        def __getattr__(self, name):
            try:
                return self[name]
            except KeyError:
                raise AttributeError(name) from None
    Pair = collections.namedtuple("Pair", "a b")
    settings, totals = Settings(gain=2.0), collections.defaultdict(float)
    order, seen = collections.OrderedDict(a=1, b=2), set()
    @op
    def f(x, key):
        totals[key] += x.sum()
        order.move_to_end(next(iter(order)))
        seen.add(key)
        settings.pop("once", None)
        return Pair(x * settings.gain, collections.OrderedDict(z=x + len(seen)))
    def main():
        for key in "aab":
            settings["once"] = settings["gain"] = settings.gain + 1
            yield f(np.ones(2), key), settings, totals, order, seen
""",
)

program(
    "functions that change",
    5,
    """
    import functools
    def helper(x, k=1.0):
        return x + k
    @op
    def f(x, g):
        return g(helper(x)) + functools.reduce(lambda a, b: helper(a * b), [x, x])
    def main():
        x = np.ones(2)
        for k in 1.0, 2.0, 3.0:
            yield f(x, lambda v: v * k)
        helper.__defaults__ = (5.0,)
        yield f(x, np.negative)
        helper.__code__ = (lambda x, k: x - k).__code__
        yield f(x, functools.partial(helper, k=2.0))
""",
)

program(
    "a captured array that plain NumPy works on",
    3,
    """
    table, shape, z = np.array([3.0, 1, 2]), np.array([3, 1]), np.array(["a", "bc"])
    @op
    def f(x):
        ranks = table.argpartition(1)
        y = x[ranks] * np.spacing(table) * len(str(z[1]))
        return y.reshape(shape), np.repeat(x, shape[[0, 1, 1]])
    def main():
        x = np.arange(3.0)
        yield f(x)
        table[0], z[1] = 0, "d"
        yield f(x)
        shape[:] = 1, 3
        yield f(x)
""",
)

program(
    "arrays that NumPy makes",
    2,
    """
    from numpy import zeros
    @op
    def f(x):
        a, b = zeros((2, 3)), np.array([[1.0, 5], [3, 2]])
        row, total = a[1], np.zeros(())
        a[0, 0] = np.sort(b, axis=None)[-1]
        row += x[:3]
        b.T[0] *= x[0]
        total += np.mean([x[0], x[1]])
        wave = np.exp(2j * np.arange(len(x))).real * np.r_[x[1:], 1.0]
        return a, b, total[()], wave, np.array([10, 20, 30])[x.argmin() % 3]
    def main():
        for n in 3, 4:
            yield f(np.arange(float(n)) + 1)
""",
)

program(
    "scalars are immutable and 0-d arrays are not",
    2,
    """
    @op
    def f(x, t0):
        t = t0
        t += 0.5
        return x * (t - t0), np.isscalar(t0), type(t0) is np.ndarray
    def main():
        for t0 in np.float64(1), np.array(1.0), np.float64(2):
            yield f(np.ones(2), t0), t0
""",
)

program(
    "draws",
    2,
    """
    import random
    class Walk:
        def __init__(self):
            self.rng, self.old = np.random.default_rng(1), np.random.RandomState(2)
        @op
        def step(self, x):
            x = x + self.rng.standard_normal(x.shape) + self.old.rand(*x.shape) * self.rng.random()
            x = x + np.random.randint(5, size=x.shape) + random.gauss(0, 1)
            return self.rng.normal(x, abs(x)), self.rng.permutation(x), self.old.choice(x, 2)
    def main():
        walk = Walk()
        for n in 3, 3, 5, 4:
            yield walk.step(np.ones(n)), walk, np.random.random(), random.random()
""",
)

program(
    "a branch on a draw",
    3,
    """
    rng = np.random.default_rng(0)
    @op
    def f(x):
        if rng.random() < 0.5:
            return x + rng.integers(9, size=2)
        rng.shuffle(x)
        return x * 2
    def main():
        x = np.arange(2.0)
        for _ in range(8):
            yield f(x), x, rng
""",
)

program(
    "generators that the function makes",
    1,
    """
    @op
    def f(x, seed):
        np.random.seed(seed)
        x = x + np.random.default_rng(seed).random(2)
        return x + np.random.RandomState(3).rand(2), np.random.rand()
    def main():
        for seed in 1, 2, 1:
            yield f(np.zeros(2), seed), np.random.rand()
""",
)

program(
    "a library's objects",
    3,
    """
    import fractions, heapq, logging, pathlib
    from numpy.polynomial import Polynomial
    curve, half, heap = Polynomial([1.0, 2.0]), fractions.Fraction(1, 2), [5, 7]
    log = logging.getLogger("program")
    @op
    def f(x):
        log.debug("called")
        heapq.heapreplace(heap, 9)
        return x * curve(2.0) * float(half) * len(pathlib.Path("ab").name) * heap[0]
    def main():
        yield f(np.ones(2)), heap
        curve.coef[0] = 7
        yield f(np.ones(2)), heap
""",
)

program(
    "a table that a counter indexes",
    2,
    """
    class Schedule:
        def __init__(self):
            self.rates, self.k, self.seed = [0.5, 0.25, 0.125], 0, 7
        @op
        def apply(self, x):
            self.k += 1
            self.seed = (self.seed * 1103515245 + 12345) & 0x7FFFFFFF
            return x * self.rates[self.k % len(self.rates)] * round(0.9**self.k, 3) + self.seed
    def main():
        schedule = Schedule()
        for _ in range(7):
            yield schedule.apply(np.ones(2)), schedule
""",
)

program(
    "copies, cycles and removals",
    2,
    """
    import copy
    class Node:
        def __init__(self, value):
            self.value, self.me, self.old = value, self, 1
    @op
    def f(node, store):
        twin = copy.copy(node)
        twin.value = twin.value + 1
        store["deep"] = copy.deepcopy(store["plain"])
        store["deep"][0] *= 2
        store["node"] = Node(twin.value)
        del store["node"].old
        if hasattr(node, "old"):
            del node.old
        return node, twin
    def main():
        node, store = Node(np.ones(2)), {"plain": [np.ones(2)]}
        for _ in range(3):
            yield f(node, store)[0], node, store
""",
)

program(
    "enums and match",
    3,
    """
    import enum, dataclasses
    G = 1.0
    class Mode(enum.Enum):
        A = 1
        B = 2
        def scale(self):
            return G * self.value
    @dataclasses.dataclass(slots=True)
    class P:
        x: np.ndarray
        mode: Mode
    @op
    def f(p, d):
        match p:
            case P(x=x, mode=Mode.A):
                y = x * p.mode.scale()
            case P(x, m):
                y = -x
        match d:
            case {"k": [a, *rest]}:
                y = y + a + len(rest)
        p.x = y
        return P(y + 1, Mode.B)
    def main():
        global G
        p = P(np.ones(2), Mode.A)
        for G in 1.0, 2.0, 3.0:
            yield f(p, {"k": [np.ones(2), 2, "s"]}).x, p.x
""",
)

program(
    "a named tuple with methods",
    3,
    """
    from typing import NamedTuple
    K = np.ones(2)
    class S(NamedTuple):
        a: np.ndarray
        t: float
        @property
        def e(self):
            return self.a * K
        def go(self):
            return self._replace(t=self.t + 1, a=self.a + K)
    @op
    def f(s):
        return s.go(), s.e
    def main():
        s = S(np.ones(2), 0.0)
        for k in range(3):
            K[0] += 1
            s, e = f(s)
            yield s, e
""",
)

program(
    "layers that train",
    1,
    """
    import abc
    class Module(abc.ABC):
        def __call__(self, *a, **k):
            return self.forward(*a, **k)
        @abc.abstractmethod
        def forward(self, x): ...
        def __setattr__(self, k, v):
            if isinstance(v, Module):
                self.__dict__.setdefault("children", {})[k] = v
            super().__setattr__(k, v)
    class Linear(Module):
        def __init__(self, n, m, rng):
            self.w = rng.normal(size=(n, m))
            self.b = np.zeros(m)
        def forward(self, x):
            self.x = x
            return x @ self.w + self.b
        def backward(self, g, lr):
            out = g @ self.w.T
            self.w -= lr * self.x.T @ g
            self.b -= lr * g.sum(0)
            return out
    class Drop(Module):
        def forward(self, x):
            self.mask = np.random.rand(*x.shape) > 0.3
            return x * self.mask
        def backward(self, g, lr):
            return g * self.mask
    class Seq(Module, list):
        def forward(self, x):
            for l in self:
                x = l(x)
            return x
    @op
    def train(net, x, y, lr):
        g = net(x) - y
        loss = (g**2).mean()
        for l in reversed(net):
            g = l.backward(g, lr)
        return loss
    def main():
        rng = np.random.default_rng(0)
        net = Seq([Linear(3, 4, rng), Drop(), Linear(4, 1, rng)])
        x, y = rng.normal(size=(5, 3)), rng.normal(size=(5, 1))
        for k in range(4):
            yield train(net, x, y, 0.01), net
""",
)

program(
    "context managers, decorators and generators",
    2,
    """
    import contextlib, functools
    state = {"training": True, "n": 0}
    @contextlib.contextmanager
    def evaluating():
        old = state["training"]
        state["training"] = False
        try:
            yield
        finally:
            state["training"] = old
    def counted(fn):
        @functools.wraps(fn)
        def w(*a):
            w.calls += 1
            return fn(*a)
        w.calls = 0
        return w
    @counted
    def g(x):
        return x * (2 if state["training"] else 3)
    @functools.singledispatch
    def h(x):
        return x + state["n"]
    def gen(x):
        for k in range(2):
            state["n"] += 1
            yield x + k
    @op
    def f(x):
        with evaluating():
            y = g(x)
        return y + g(x) + sum(gen(x))
    def main():
        for k in range(3):
            yield f(np.ones(2)), state, g.calls
""",
)

program(
    "a registry of functions",
    4,
    """
    import functools
    G = 1
    @functools.singledispatch
    def h(x):
        return x + G
    @h.register
    def _(x: np.ndarray):
        return x * G * 10
    @op
    def f(x):
        return h(x), h(2)
    def main():
        global G
        for G in 1, 2, 3:
            yield f(np.ones(2))
""",
)

program(
    "counters",
    4,
    """
    import collections
    c = collections.Counter()
    d = collections.defaultdict(list)
    @op
    def f(x, k):
        c[k] += 1
        c.update(["z"])
        d[k].append(x.sum())
        return x * c[k]
    def main():
        for k in "aaba":
            yield f(np.ones(2), k), c, d
""",
)

program(
    "imports, eval and globals()",
    2,
    """
    import sys, types
    m = sys.modules["mycfg"] = types.ModuleType("mycfg")
    m.a = 1.0
    @op
    def f(x):
        import mycfg, numpy.linalg as la
        from math import sqrt
        from numpy import zeros
        y = zeros(2)
        y[0] = x[0] * sqrt(mycfg.a)
        mycfg.b = y
        globals()["q"] = la.norm(y)
        return eval("y+m.a")
    def main():
        for m.a in 1.0, 4.0, 9.0:
            yield f(np.ones(2)), m.b, q
""",
)

program(
    "objects as keys",
    1,
    """
    class P:
        def __init__(self):
            self.v = np.ones(2)
    ps = [P(), P()]
    mom = {p: np.zeros(2) for p in ps}
    byid = {id(p): 1.0 for p in ps}
    @op
    def f(g):
        for p in ps:
            mom[p] = 0.9 * mom[p] + g
            p.v -= mom[p] * byid[id(p)]
        return sum(m for p, m in mom.items())
    def main():
        for k in range(3):
            yield f(np.ones(2)), ps, list(mom.values())
""",
)

program(
    "ops with state inside an op",
    4,
    """
    n = [0]
    @op
    def inner():
        n[0] += 1
        return np.ones(2) * n[0]
    class A:
        k = 1
        @op
        def m(self, x):
            self.k += 1
            return x * self.k
    a = A()
    @op
    def f(x):
        return a.m(x) + inner() + A.m(a, x)
    def main():
        inner()
        a.m(np.ones(2))
        for k in range(3):
            yield f(np.ones(2)), n, a
""",
)

program(
    "names that come to exist",
    5,
    """
    class A:
        pass
    a = A()
    d = {}
    @op
    def f(x):
        try:
            g = a.gain
        except AttributeError:
            g = 1
        try:
            g += d["k"]
        except KeyError:
            pass
        try:
            g += LATE
        except NameError:
            pass
        return x * g * abs(-1)
    def main():
        global LATE, abs
        yield f(np.ones(2))
        A.gain = 2
        yield f(np.ones(2))
        d["k"] = 1
        yield f(np.ones(2))
        LATE = 5
        yield f(np.ones(2))
        abs = lambda v: 7
        yield f(np.ones(2))
""",
)

program(
    "other draws",
    2,
    """
    rng = np.random.default_rng(0)
    P = np.array([0.2, 0.8])
    data = np.arange(12.0).reshape(6, 2)
    @op
    def f(x):
        i = rng.choice(len(data), 3, replace=False)
        b = data[i]
        o = np.empty(2)
        rng.random(out=o)
        l = [1, 2, 3]
        rng.shuffle(l)
        return (
            b
            + x
            + rng.choice(2, p=P)
            + rng.multivariate_normal(np.zeros(2), np.eye(2))
            + o
            + rng.binomial(5, 0.5, size=x.shape)
            + rng.standard_normal(2, dtype=np.float32),
            l,
            rng.permutation(6)[:2],
            np.random.normal(x, 1),
        )
    def main():
        for k in range(3):
            yield f(np.ones(2)), rng
""",
)

program(
    "a weak reference",
    2,
    """
    import weakref
    class Parent:
        n = 0
    parent = Parent()
    link = weakref.ref(parent)
    @op
    def f(x):
        link().n += 1
        return x * link().n
    def main():
        for _ in range(4):
            yield f(np.ones(2)), parent
""",
)
