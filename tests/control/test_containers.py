"""Lists, dicts and iterators that a loop or a branch reaches by more than one route."""

import numpy as np
import pytest

import tdsl
from tests.control.harness import agree
from tests.lang.harness import sample

X = abs(sample(20))


def test_a_list_grows_through_its_bound_method_or_a_tuple():
    def collect(x):
        values, pair = [], ([], [])
        append = values.append
        for value in x:
            append(value)
            pair[1].append(2 * value)
        return np.array(values) + np.array(pair[1]), len(pair[0])

    agree(collect, (X,), (X[:17],), loops=1)


def test_a_copy_by_another_name_is_not_the_list():
    def collect(x):
        values = []
        held = (values,)
        for value in x:
            values.append(value)
        return len(held[0] + [1]), len(values)

    agree(collect, (X,))


def test_an_item_of_a_grown_list_is_changed_in_place():
    def collect(x):
        records = []
        for value in x:
            records.append({"value": value})
        for record in records:
            record["value"] += 1
        return records[0]["value"]

    agree(collect, (X,))


def test_an_iterator_that_is_reached_by_its_method():
    def count(x):
        following = iter(range(99)).__next__
        for _ in x:
            following()
        return following()

    agree(count, (X,))


def test_0d_arrays_stay_mutable_through_a_branch():
    def update(x):
        chosen = other = np.array(1.0) if x[0] > 0 else np.array(2.0)
        chosen += 1
        return other + 0

    agree(update, (X,), (-X,))


def _two_names(x):
    if x[0] > 0:
        first = second = [x[0]]
    else:
        first = second = [x[1]]
    first[0] = x[5]
    return second[0]


def _moved_key(x):
    table = {"a": x[0], "b": x[1]}
    if x[0] > 0:
        table["a"] = table.pop("a")
    return list(table.values())


def _two_orders(x):
    return list(({"a": 1, "b": 2} if x[0] > 0 else {"b": 3, "a": 4}).values())


def _singleton(x):
    match bool(x[0] > 0):
        case True:
            return 1
    return 2


def _strides(x):
    return (x[::2] if x[0] > 0 else x[::2].copy()).strides


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (_two_names, "later changed in place"),
        (_moved_key, "order of the keys"),
        (_two_orders, "on one side and a dict"),
        (_singleton, "needs a number now"),
        (_strides, "strides for this array are not known"),
    ],
)
def test_what_a_branch_would_lose_is_refused(function, reason):
    with pytest.raises(tdsl.TraceError, match=reason):
        tdsl.op(function)(X)
