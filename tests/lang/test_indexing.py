"""Reading and writing through keys, with NumPy's view and overlap semantics."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tdsl
from tests.lang.harness import Recording, check, run, sample

SHAPES = arrays.array_shapes(min_dims=1, max_dims=3, min_side=0, max_side=6)
BOUNDS = st.none() | st.integers(-8, 8)
SLICES = st.builds(slice, BOUNDS, BOUNDS, st.sampled_from([None, 1, 2, -1, -3]))
INDEX_ARRAYS = arrays.arrays(
    "i4", st.sampled_from([(), (1,), (2,), (3, 1)]), elements=st.integers(-3, 2)
)
ITEMS = st.one_of(SLICES, st.integers(-3, 2), st.none(), st.just(...), INDEX_ARRAYS)


@settings(max_examples=250)
@given(SHAPES, st.lists(ITEMS, max_size=4), st.booleans())
def test_any_key(shape, items, passed):
    """Index arrays and integers are either arguments or captured."""

    def key(given):
        return tuple(given if passed else items)

    def read(x, *given):
        return x[key(given)]

    def write(x, *given):
        x[key(given)] = x[key(given)] * 2 + 1

    x = sample(*shape)
    try:
        expected = read(x, *items)
    except IndexError:
        with pytest.raises(IndexError):
            run(read, x, *items)
        return
    if expected.size or not any(isinstance(item, np.ndarray) for item in items):
        check(read, x, *items)
        check(write, x, *items)


@given(SLICES, SLICES, st.integers(2, 9))
def test_a_trace_is_right_for_every_size_that_passes_its_guards(first, second, size):
    def function(x):
        return x[first][second]

    recording = Recording(function, sample(size))
    for x in map(sample, range(2, 12)):
        if recording.accepts(x):
            check(function, x, runner=recording)


def views_see_writes(x):
    row, turned, before = x[1], x.T, x * 1
    x += 1
    row[::2] *= 2
    turned[0] = -turned[1]
    return row, turned, before, x


def overlapping(x):
    x[1:] = x[:-1]
    x[:, ::-1] += x
    x[:3, :3] += x[:3, :3].T
    np.add(x[0], x[1], out=x[1])


def swap_rows(x):
    x[[0, 1]] = x[[1, 0]]
    x[0], x[2] = x[2], x[0]


def elements_are_copies(x):
    first, total = x[0, 0], x.astype(int).sum()
    alias = total
    total += 0.5
    x[0, 0] = 9
    cell = x[1, 1, ...]
    cell += 1
    return first, alias, total


def copies_are_apart(x):
    copies = [x.copy(), x.astype(x.dtype), +x, x[[0, 1]], x.flatten(), x.sum(()), x.clip(), x**1]
    for each in copies:
        each += 1
    return copies


def through_reshape(x):
    flat, raveled = x.reshape(-1), x.ravel()
    flat[2] = 100
    x[1] = 7
    raveled *= 2
    return flat, raveled, x


def through_contiguous(x):
    y = np.ascontiguousarray(x)
    y[0] = 1
    return y


def local_through_reshape(x):
    y = x.copy()
    z = y.reshape(2, -1)
    z += 1
    z[0, 1:] = 3
    y[None][0, 2] = 5
    return y, z


def temporary_through_reshape(x):
    y = (x.T + 1).reshape(-1)
    y += 1
    return y


def masks(x):
    x[x < -3] = 0
    x[x > 3] *= 2
    x[x < 0] = np.sqrt(-x[x < 0]) + 1
    x[x[:, 0] > 1] = x[0]
    x[:, x[1] > 1] -= 1
    x[x[:, 1] > 0, 2] = 5
    x[np.array([True, False, True])] += 1
    return x[x > 1].sum(), x[x > 1].max(), x[x > 1].mean(), x[x[:, 0] > -9].sum(axis=0)


def mask_takes_a_list(x):
    x[x == x.max()] = [1.5]
    y = x.copy()
    y[:] = 0
    y[0, 1] = y[2, 2] = 1
    x[y > 0] = x[1, :2]


def unbuffered(x):
    places = (abs(x[0]) % 3).astype(int)
    np.add.at(x, places, 1)
    np.maximum.at(x[0], places, x[1] * 1)
    np.subtract.at(x, (places, places), x[2] * 1)


def along_axes(x):
    best = x.argmax(1, keepdims=True)
    picked = np.take_along_axis(x, best, 1), x.take([7, -1]), np.take(x, [9, -9], 1, mode="wrap")
    np.put_along_axis(x, best, 0, 1)
    np.fill_diagonal(x, -1)
    np.copyto(x, 2, where=x > 3)
    return picked


def casts_on_assignment(x):
    y = x.astype(np.int16)
    y[0], y[1, 1], y[2] = x[1], 2.7, x[None, None, 0]
    bits = x.view(np.int64)
    x.fill(1)
    x.real[0], np.real(x)[1] = 2, 3
    return y, bits


def numpy_constructors(x):
    x = np.asarray(x)
    out, total = np.zeros((len(x), x.shape[1] + 1)), np.ones(x.shape[1])
    out[:, 1:] = x
    out[0, 0] = x.sum()
    total += x[0]
    return out, total, np.eye(4)[x.argmax(1)], np.array([x.min(), x.max()])


PROGRAMS = [
    *(views_see_writes, overlapping, swap_rows, elements_are_copies, copies_are_apart),
    *(through_reshape, through_contiguous, local_through_reshape, temporary_through_reshape),
    *(masks, mask_takes_a_list, unbuffered, along_axes, casts_on_assignment, numpy_constructors),
]
LAYOUTS = {
    "rows": lambda: sample(3, 4),
    "columns": lambda: sample(4, 3).T,
    "strided": lambda: sample(3, 8)[:, ::2],
    "padded": lambda: sample(3, 6)[::-1, :4],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_updates(program, layout):
    check(program, LAYOUTS[layout](), rtol=1e-12)


def test_numpy_is_left_as_it_was():
    zeros = np.zeros
    run(numpy_constructors, sample(3, 4))
    assert np.zeros is zeros


def test_an_update_of_a_slice_is_one_scatter_of_the_slice():
    def function(x):
        x[1:3] += 1

    (update,) = Recording(function, sample(100)).graph.updates
    assert update.value.inputs[0] is update.argument
    assert update.value.inputs[1].shape[0].value == 2


def test_a_write_is_refused_if_sharing_is_unknown():
    def function(x):
        y = x.T + 1
        y.reshape(-1)[0] = 1
        return y

    with pytest.raises(tdsl.TraceError, match="layout"):
        run(function, sample(3, 4))


@pytest.mark.parametrize("index", [3, -4, 2**62])
def test_a_bad_index_in_data_raises_before_any_write(index):
    def function(x, places):
        x[places] = 1

    x = np.zeros(3)
    with pytest.raises(IndexError, match="test_indexing"):
        run(function, x, np.array([0, index]))
    assert not x.any()


def test_long_chains_of_views_and_writes_do_not_recurse():
    def function(x):
        y = x
        for _ in range(1100):
            y = y[::-1]
        y[0] = 1
        return y

    check(function, sample(3))


STEPS = st.sampled_from(
    [
        *(np.transpose, np.ravel, np.squeeze, np.copy, lambda x: np.ascontiguousarray(x)),
        *(lambda x: x[None], lambda x: x[..., ::2], lambda x: x[::-1], lambda x: x[1:]),
        *(lambda x: x.reshape(-1), lambda x: x.reshape(x.shape[::-1]), lambda x: x * 2),
        *(lambda x: x.reshape(-1, x.shape[-1]), lambda x: x.reshape(*x.shape[:-1], 2, -1)),
    ]
)
FULL_SHAPES = st.tuples(*[st.sampled_from([2, 3, 4, 6])] * 3)


@settings(max_examples=60)
@given(st.lists(STEPS, min_size=1, max_size=4), st.integers(0, 4), FULL_SHAPES, FULL_SHAPES)
def test_a_write_reaches_the_views_that_it_reaches_in_numpy(steps, written, shape, other_shape):
    def function(x):
        chain = [x]
        for step in steps:
            chain.append(step(chain[-1]))
        target = chain[written % len(chain)]
        target += 1
        target[..., :1] = 7
        return chain

    try:
        function(sample(*shape))
    except (ValueError, IndexError, TypeError):
        assume(False)
    try:
        recording = Recording(function, sample(*shape))
    except tdsl.TraceError as error:
        assume("layout" not in str(error))
        raise
    check(function, sample(*shape), runner=recording)
    if recording.accepts(sample(*other_shape)):
        check(function, sample(*other_shape), runner=recording)


@pytest.mark.parametrize("shape", [(2, 3, 2), (2, 3, 4)])
def test_a_reshape_is_a_view_if_its_extents_happen_to_stay(shape):
    def function(x):
        x.T.reshape(x.shape)[0] = 7

    check(function, sample(*shape))
