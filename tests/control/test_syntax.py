"""Python's own loops, branches and jumps on traced values, against plain Python."""

import itertools
import math

import numpy as np
import pytest

import tdsl
from tests.control.harness import agree
from tests.lang.harness import sample

X, Y, A = sample(9), sample(9)[::-1] + 0.5, sample(6, 6)
INTS = np.array([3, -7, 12, 0, 5, 5, -1])


def test_a_new_count_does_not_compile_again():
    def diffuse(u, steps):
        for step in range(steps):
            if step % 100 == 7:
                u = -u
            u = u + 0.1 * (np.roll(u, 1) - u)
        return u

    op = agree(diffuse, (X, 3), (X, 0), (X, 1), (X, 5000), loops=1)
    assert op.cache_info().compiles == 1


def test_ranges():
    def walk(x, start, stop, step):
        total, i = 0.0, -1
        for i in range(start, stop, step):
            total = total * 0.5 + x[i]
        return total, i

    agree(walk, (X, 0, 9, 2), (X, 8, -9, -3), (X, 4, 4, 1), (X, 0, 10, 1), (X, 0, 5, 0), loops=1)


def test_arrays_enumerate_zip_and_reversed():
    def mix(a, x, y):
        total = 0
        for k, (row, v, w) in enumerate(zip(a, reversed(x), y[2:]), start=1):  # noqa: B905
            row[1:] += k * v
            total += row * w
        return total

    agree(mix, (A, X, Y), (A[:2], X, Y), loops=1)


def test_break_continue_and_else():
    def search(x, limit):
        total = 0.0
        for i, v in enumerate(x):
            if v < 0:
                if i > 6:
                    break
                continue
            total += v
            if total > limit:
                break
            x[i] = total
        else:
            negated = -total
            total = negated
        return total, i

    agree(search, (X, 3.0), (abs(X), 1e9), (X, 1e9), (-abs(X), 0.0), loops=1)


def test_return_from_nested_loops():
    def find(a, limit):
        for i in range(len(a)):
            for j in range(i):
                if a[i, j] > limit:
                    return i, j, a[i] * 2
                a[i, j] = 0
        return -1, -1, a[0]

    agree(find, (A, 3.0), (A, 99.0), (A, -99.0), loops=2)


def test_while():
    def collatz(start):
        n, steps = int(start[0]), 0
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps += 1
        return steps

    def newton(a, tolerance):
        x = a.copy()
        while True:
            step = (x * x - a) / (2 * x)
            x -= step
            if abs(step).max() < tolerance:
                return x

    def until(x, end):
        t = 0.0
        while t < end:
            x, t = x * 0.9 + t, t + 0.25
        return x

    def counting(x):
        for k in itertools.count(3):
            x = x / 2
            if x.max() < 1 / k:
                break
        return x, k

    agree(collatz, (np.array([27, 0]),), (np.array([1, 0]),), loops=1)
    agree(newton, (abs(X) + 1, 1e-9), loops=1)
    op = agree(until, (X, 2.0), (X, 0.0), (X, 100.0), loops=1)
    assert op.cache_info().compiles == 1
    agree(counting, (abs(X),), loops=1)


def test_boolean_operators_short_circuit():
    def run(x, k):
        i = int(k[0])
        while i < len(x) and not x[i] < 0:
            i += 1
        inside = 0 < i < len(x) - 1 and x[i + 1] > 0
        return i, inside, (x[0] > 9 or x[1]) * 1.0, i in (1, 2), i if i > 2 else -i

    agree(run, *[(x, np.array([k, 0])) for x in (X, abs(X)) for k in (0, 3, 20)], loops=1)


def test_only_the_branch_taken_writes_or_raises():
    def guarded(x, y):
        if x.sum() > 0:
            y[::2] += x[::2]
        elif x[0] > 0:
            raise KeyError(f"{x[0]:.2f} is too large")
        else:
            assert x[1] < 0, "not negative"
            x[20] = 1
        return y * 2

    signs = ([1] * 9, [1] + [-9] * 8, [-1, 1] + [-9] * 7, [-1] * 9)
    op = agree(guarded, *[(abs(X) * each, Y) for each in signs])
    with pytest.raises(KeyError, match=r"is too large.*test_syntax\.py"):
        op(abs(X) * signs[1], Y.copy())


def test_helpers_and_nested_functions():
    def clamp(v, low):
        if v < low:
            return low
        return v

    def run(x):
        calls = 0

        def visit(v):
            nonlocal calls
            calls += 1 if v > 0 else 2
            return clamp(v, -1.0)

        for i in range(len(x)):
            x[i] = visit(x[i])
        return calls

    agree(run, (X,), loops=1)


def test_slices_from_counters_and_from_data():
    def solve(a, b):
        x = np.zeros_like(b)
        for i in range(len(b)):
            x[i] = (
                (b[i] - a[i, :i] @ x[:i]) / a[i, i] + a[i, i + 1 :].sum() + b[i - 2 : i + 2].sum()
            )
        return x

    def segments(values, weights, bounds):
        out = (
            tdsl.zeros(len(bounds) - 1)
            if isinstance(bounds, tdsl.Tensor)
            else np.zeros(len(bounds) - 1)
        )
        for i in range(len(out)):
            part = slice(bounds[i], bounds[i + 1])
            out[i] = (values[part] * weights[part]).sum() + values[part][::-2].size
        return out

    agree(solve, (A, X[:6]), (A[:2, :2], X[:2]), loops=1, rtol=1e-12)
    agree(segments, (X, Y, np.array([0, 3, 3, 4, -2, 99, -99, 1])), loops=1, rtol=1e-12)


def test_an_extent_that_follows_a_counter_may_be_zero_or_one():
    def largest(x, first):
        for i in range(first, len(x)):
            x[i] = x[:i].max() + x[:i].mean()

    def tail(x, w):
        for i in range(0, len(x), 4):
            w += x[i : i + 4]

    agree(largest, (X, 1), (X, 0), loops=1, rtol=1e-12)
    agree(tail, (X, Y[:4]), (X[:8], Y[:4]), (X[:6], Y[:4]), loops=1)


def test_an_index_out_of_range_names_its_line():
    def overrun(x, n):
        for i in range(n):
            x[i] += 1

    with pytest.raises(IndexError, match=f"line {overrun.__code__.co_firstlineno + 2}"):
        tdsl.op(overrun)(X.copy(), 10)
    assert "assert" not in agree(overrun, (X, 9), (X, 3)).compile(X, 9).ir("traced")


@pytest.mark.parametrize("dtype", ["float32", "uint8", "int64"])
def test_dtypes_settle(dtype):
    def totals(x):
        total, scale, least = 0, 0.1, math.inf
        for v in x:
            total += v
            scale = scale * scale * 3 + v * 0.01
            least = min(least, v)
        return total, scale, least

    agree(totals, ((abs(X) * 9).astype(dtype),), loops=1)


def test_the_first_trip_may_differ():
    def best_row(a):
        best, state = None, {}
        for row in a:
            if best is None or row.sum() > best.sum():
                best = row * 1
            state["last"] = state.get("last", 0) + row
        return best, state["last"]

    def first_positive(x):
        found = None
        for v in x:
            if v > 0:
                found = v
                break
        return -1.0 if found is None else found

    agree(best_row, (A,), loops=1)
    agree(first_positive, (X,), (-abs(X),))


def test_a_variable_that_may_be_unassigned_raises_only_if_it_is():
    def run(x):
        if x[0] > 0:
            y = x * 2
        if x[1] > 0:
            return y
        return x

    agree(run, *[(np.array(x),) for x in ([1.0, 1], [1.0, -1], [-1.0, -1], [-1.0, 1])])


def test_python_integers_keep_their_meaning():
    def integers(pair):
        a, b = int(pair[0]), pair[1].item()
        return a + b, a - b, a * b, a // b, a % b, a / b, a & b, a ^ b, ~a, abs(a), -a, a >> 3

    def shifts(pair):
        a, b = int(pair[0]), int(pair[1])
        return a << b, a >> b, a ** abs(b)

    op = agree(integers, *[(np.array(p),) for p in ([7, -2], [-7, 2], [5, 0], [2**31, 2**31])])
    for pair in ([2**62, 2**62], [2**32, 2**31], [-(2**63), -1], [-(2**63), 1]):
        with pytest.raises(OverflowError, match="64 bits"):
            op(np.array(pair))
    op = agree(shifts, *[(np.array(p),) for p in ([3, 5], [-2, 61], [0, 99], [1, -1])])
    for pair in ([1, 63], [3, 40], [1, 200]):
        with pytest.raises(OverflowError, match="64 bits"):
            op(np.array(pair))


def test_a_carried_integer_that_outgrows_64_bits_is_an_error():
    def fibonacci(n):
        a, b = 0, 1
        for _ in range(n):
            a, b = b, a + b
        return a

    op = agree(fibonacci, (90,), (0,), loops=1)
    with pytest.raises(OverflowError, match="64 bits"):
        op(100)


def test_math_on_numbers_from_data():
    def run(x):
        v = float(x[0])
        whole = math.floor(v), round(v), int(v), math.isnan(v)
        return math.sqrt(v), math.log(v, 2), math.exp(v), v**1.5, 1 / v, np.float32(v), *whole

    values = (2.5, 3.5, 0.0, -1.0, 1e4, math.nan)
    agree(run, *[(np.array([v, 0]),) for v in values], rtol=1e-14)


def test_min_and_max_keep_the_earlier_of_unordered_values():
    def run(x, k):
        return max(x[0], x[1]), min(x[0], x[1], 0.0), max(x), min(k[0], k[1]), sum(x), any(x > 5)

    agree(run, *[(np.array(x), INTS) for x in ([1, np.nan], [np.nan, 1], [0.0, -0.0], [7.0, 2])])


def test_tables_of_numbers_take_an_index_from_data():
    def run(x):
        moves, total = [3, -1, 4], 0
        for v in x:
            total += moves[v % 3]
        return total

    agree(run, (INTS,), loops=1)


def test_comprehensions():
    def run(a, x):
        dots = [sum(a[i, j] * x[j] for j in range(i + 1)) for i in range(len(a))]
        kept = [v * 2 for v in x if v > 0]
        return np.array(dots), np.array(kept), len(kept), all(v < 9 for v in x if v > 0)

    agree(run, (A, X), (A, abs(X) * 9))


def test_the_least_of_items_that_may_be_none():
    def cheapest(cost, limit):
        best = np.zeros(len(cost))
        for i in range(1, len(cost)):
            best[i] = min(best[j] + cost[j, i] for j in range(i) if cost[j, i] < limit)
        return best

    agree(cheapest, (A, 99.0), (A, 0.0), loops=2)


def test_an_error_of_shapes_in_a_branch_belongs_to_those_shapes():
    def run(x, y):
        if x[0] > 0:
            x = x + y
        return x

    agree(run, (-abs(X), Y[:4]), (abs(X), Y[:4]), (abs(X), Y))


def test_lists_that_a_loop_appends_to():
    def trajectory(x, steps):
        states, energies = [x], []
        for _ in range(steps):
            states.append(states[-1] * 0.5 + 1)
            energies.append((states[-1].max(), len(states)))
        return np.stack(states, 1), np.concatenate(states), np.array(energies), states[1]

    def residuals(x):
        history = []
        while x.max() > 0.01:
            x = x * 0.9
            history.append(x.max())
        return (
            np.mean(history),
            np.hstack(history),
            history[-1],
            max(history),
            np.array(history[::-2]),
        )

    agree(trajectory, (X, 5), (X, 40), loops=1)
    agree(residuals, (abs(X),), (abs(X) * 1e30,), rtol=1e-12)


def test_a_list_takes_room_only_for_the_trips_that_are_made():
    def run(x):
        counts, seen, k = [], [], 0
        for i in range(10**15):
            seen.append(x[i])
            if x[i] > 0:
                k += 2
                counts.append(k + 1)
            if i == 7:
                break
        return counts, seen

    agree(run, (X,), loops=1)


def test_lists_that_branches_and_several_loops_append_to():
    def run(x):
        out = [x[0]]
        for k in range(3):
            if x[k] > 1:
                out.append(x[k])
        if x[0] >= 0:
            for v in x:
                out.append(v * 2)
        for v in x:
            out.append(v)
        return out

    agree(run, (X,), (-X,), loops=2)


def test_a_scalar_from_data_picks_a_view():
    def run(a):
        row = a[np.argmax(a[0])]
        row[0] = 5
        a[:, 1] = 6
        return row * 2, a[max(range(len(a)), key=lambda i: a[i, 2])]

    agree(run, (A,))


def test_elimination_with_pivots():
    def solve(a, b):
        for k in range(len(b)):
            p = k + np.argmax(abs(a[k:, k]))
            if p != k:
                a[[k, p]], b[[k, p]] = a[[p, k]], b[[p, k]]
            factors = a[k + 1 :, k] / a[k, k]
            a[k + 1 :, k:] -= np.outer(factors, a[k, k:])
            b[k + 1 :] -= factors * b[k]

    agree(solve, (A, X[:6]), loops=1)


def test_a_step_that_follows_a_counter():
    def sieve(n):
        is_prime, marks = np.ones(n, bool), np.zeros(n)
        for i in range(2, n):
            if is_prime[i]:
                is_prime[i * i :: i] = False
                for j in range(i, n, i):
                    marks[j] += 1
        return is_prime, marks

    agree(sieve, (50,), loops=2)


def test_python_complex_numbers_are_carried():
    def escapes(n):
        counts = np.zeros(n, int)
        for i in range(n):
            c, z = complex(-2 + 3 * i / n, 0.3), 0j
            while abs(z) <= 2 and counts[i] < 30:
                z = z * z + c
                counts[i] += 1
        return counts

    agree(escapes, (12,), loops=2)


def test_local_containers_and_objects_are_carried():
    class Totals:
        def __init__(self):
            self.count, self.sums = 0, [0.0, 0.0]

        def add(self, v):
            self.count += 1
            if v > 0:
                self.sums[0] += v
            else:
                self.sums[1] += v

    def run(x):
        totals, state = Totals(), {"last": x[0]}
        for v in x:
            totals.add(v - state["last"])
            state["last"] = v
        return totals.count, totals.sums

    agree(run, (X,), loops=1)


def test_state_is_found_by_any_route():
    def run(x):
        def counted():
            counted.calls += 1

        counted.calls, boxes = 0, {"a": [0.0], "b": [1.0]}
        values = boxes.values()
        for v in x:
            counted()
            for box in values:
                box[0] += v
        return counted.calls, boxes

    agree(run, (X,), loops=1)


def test_an_inner_swap_writes_to_arrays_that_the_outer_loop_made_one():
    def exchange(b):
        c = b * 2
        for _ in range(len(b) - 5):
            for j in range(len(b)):
                c[j] += 1
                b, c = c, b
            c = b

    agree(exchange, *[(np.zeros(n),) for n in (7, 6, 8)], loops=2)


def test_a_branch_swaps_and_writes_arrays_that_may_be_the_same():
    def exchange(b, flags):
        c, d = b * 2, b
        for flag in flags:
            b, d = d, b
            if flag:
                c, b = b, c
                b[0] += 10
        return b + 2 * c + 4 * d

    agree(exchange, *[(np.ones(3), np.arange(7) % k > 0) for k in (2, 3, 9)], loops=1)


def test_code_grows_in_proportion_to_unrolled_swaps_in_nested_branches():
    def exchange(a, b, flags, rows):
        total = a * 0
        for row in rows:
            c = b
            if flags[row, 0]:
                if flags[row, 1]:
                    a, b = b, a
                    b[:] = row
                total = total + c
        return total

    def size(count):
        def function(a, b, flags):
            return exchange(a, b, flags, list(range(count)))

        flags = np.arange(24).reshape(12, 2) % 5 > 0
        ours, theirs = ([np.zeros(3), np.ones(3), flags] for _ in range(2))
        op = tdsl.op(function)
        assert np.array_equal(op(*ours), function(*theirs))
        assert np.array_equal(ours[:2], theirs[:2])
        return op.compile(*ours).ir("loops").count("where(")

    assert size(12) < 2.5 * size(6)


def test_swapped_buffers_leave_the_arguments_as_python_does():
    def relax(u, v, steps):
        for _ in range(steps):
            v[1:-1] = 0.5 * (u[2:] + u[:-2])
            u, v = v, u
        u[0] += 1
        return u

    agree(relax, (X, Y, 3), (X, Y, 4), (X, Y, 0), loops=1)


def test_a_write_reaches_the_array_that_a_variable_turned_out_to_be():
    def pick(x, y):
        z = x if x[0] > 0 else y
        z[1] = 7
        x[2] = 8
        return z + x

    def first_trip_writes(x, n):
        for _ in range(n):
            x[0] += 1
            x = x * 2
        x[1] = 0
        return x

    agree(pick, (abs(X), Y), (-abs(X), Y))
    agree(first_trip_writes, (X, 3), (X, 1), (X, 0), loops=1)


def test_loops_that_need_python_are_unrolled():
    def layers(x, n):
        layers = [np.sin, np.abs, np.negative, np.floor] * 5
        for i in range(n):
            x = x + layers[i](x) * 0
        return x

    def growing(x, n):
        for _ in range(n):
            x = np.concatenate([x, x[:1]])
        return x

    def needed_later(x, n):
        k = 1
        for _ in range(n):
            k, x = k * 2 % 5, x + 1
        return (x, -x, x * 2, x * 3, x * 4)[k]

    def series(x):
        total, factorial = x * 0, 1
        for k in range(1, 30):
            factorial *= k
            total += x**2 / factorial
        return total

    def draining(x):
        numbers, pending = iter(range(99)), list(range(20))
        while pending:
            x = x + pending.pop() * next(numbers)
        return x

    def rows_written(a):
        rows = [a[i] for i in range(len(a))]
        rows[0][1] = 7
        for row in rows:
            row += 1

    def caught(x):
        for i in range(20):
            try:
                x = x + x[i]
            except IndexError:
                x = x - 1
        return x

    agree(layers, (X, 20), (X, 2), loops=0)
    agree(rows_written, (A,), loops=0)
    agree(growing, (X, 3), loops=0)
    agree(needed_later, (X, 3), (X, 4), loops=0)
    for function in (series, draining, caught):
        agree(function, (X,), loops=0)


def test_what_cannot_be_carried_is_an_error_only_if_it_is_used():
    def run(x, is_used):
        label = "none"
        if x[0] > 0:
            label = "positive"
        if is_used:
            return x * len(label)
        return x

    agree(run, (X, False))
    with pytest.raises(tdsl.TraceError, match=r"label is the string 'positive' on one side") as e:
        tdsl.op(run)(X, True)
    assert f"line {run.__code__.co_firstlineno + 5}" in str(e.value)


def test_what_a_region_cannot_pass_on_is_refused():
    def mutated_item(x):
        history = []
        while x[0] < 9:
            x += 1
            history.append(x[:2])
        return np.array(history)

    def marked(x):
        seen = set()
        if x[0] > 0:
            seen.add(1)
        return x * len(seen)

    def advanced(x):
        numbers = iter([1, 2, 3])
        if x[0] > 0:
            x = x * next(numbers)
        return x * next(numbers)

    def shared_list(x):
        first = second = [0.0]
        if x[0] > 0:
            second = [1.0]
        second[0] = 5.0
        return x * first[0]

    def searched(x):
        queue = [x[0], x[1]]
        for v in queue:
            if v > 1:
                queue.append(v - 1)
        return np.array(queue)

    def recursive(x):
        return x if x[0] > 9 else recursive(x + 1)

    for function in (mutated_item, marked, advanced, shared_list, searched, recursive):
        with pytest.raises(tdsl.TraceError, match=r"test_syntax\.py"):
            tdsl.op(function)(X.copy())


def test_only_the_side_taken_overflows():
    def step(x):
        n = int(x[0])
        return n // 2 if n % 2 == 0 else 3 * n

    edge = (2**63 - 1) // 3 | 1
    op = agree(step, *[(np.array([n]),) for n in (2**62, -(2**63), 7, edge - 2, 2 - edge)])
    for n in (edge, -edge):
        with pytest.raises(OverflowError, match="64 bits"):
            op(np.array([n]))
