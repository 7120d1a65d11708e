"""A quick slice of the random programs. `python -m tests.fuzz` runs as many as you like."""

import numpy as np
import pytest

import tdsl
from tests.fuzz import aliases, language, loops, scalars
from tests.fuzz.generator import generate
from tests.fuzz.runner import check, compare
from tests.trust.fences import needs_fences


@pytest.mark.parametrize("seed", range(100))
def test_each_pass_keeps_the_meaning_of_a_random_program(seed):
    check(generate(seed), "none")


@pytest.mark.parametrize("seed", range(100))
def test_a_random_program_agrees_with_numpy(seed):
    check(generate(seed), "wormhole_n150" if seed % 5 == 4 else "cpu", seed)


@needs_fences
@pytest.mark.parametrize("seed", range(30))
def test_random_loops_and_branches_agree_with_numpy(seed):
    statements, dtype = loops.generate(seed)
    assert loops.check(loops.text_of(statements), dtype, seed) != "refused"


@needs_fences
@pytest.mark.parametrize("seed", sorted({*range(12)} - {4, 6}))  # those write to a possible view
def test_arrays_passed_among_variables_agree_with_numpy(seed):
    statements, dtype = aliases.generate(seed)
    assert aliases.check(aliases.text_of(statements), dtype, seed) != "refused"


@pytest.mark.parametrize("seed", range(10, 30))
def test_scalars_of_mixed_types_agree_with_python(seed):
    statements, dtypes = scalars.generate(seed)
    assert scalars.check(scalars.text_of(statements), dtypes, seed) != "refused"


@needs_fences
@pytest.mark.parametrize("seed", range(60))
def test_the_whole_language_agrees_with_its_oracles(seed):
    statements, setting = language.generate(seed)
    outcome = language.check(language.text_of(statements), setting, seed)
    assert "refused" not in outcome or setting.device != "cpu"


@pytest.mark.parametrize(
    ("actual", "expected"),
    [(0.0, -0.0), (np.nan, 1.0), (1.0, np.nextafter(1, 2)), (np.float32(1), 1.0), ([1], 1)],
)
def test_the_comparison_is_strict(actual, expected):
    with pytest.raises(AssertionError):
        compare(actual, expected, None)


def test_a_reduction_over_an_empty_axis_and_a_symbolic_one():
    assert tdsl.sum(np.zeros((0, 100), np.int32)) == 0
