import pytest

from tests.state.generator import check, generate
from tests.state.twins import assert_close, history


@pytest.mark.parametrize("seed", range(40))
def test_agrees_with_python(seed):
    check(seed)


def test_the_comparison_notices_a_call_that_does_nothing():
    def first_call_only(function):
        results = []
        return lambda *args: (results or results.append(function(*args)) or results)[0]

    source = generate(0)
    with pytest.raises(AssertionError):
        assert_close(history(source, first_call_only), history(source, lambda f: f))
