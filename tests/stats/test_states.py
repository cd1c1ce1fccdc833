"""States of generated rows: the laws of merging, and every moment against exact arithmetic."""

from functools import reduce

import numpy as np
import pytest

from r2stream.stats.figures import figures_of
from r2stream.stats.grouping import reduce_rows
from r2stream.stats.state import STATE, as_floats, empty_states, merge_into
from r2stream.stats.values import Values
from tests.support.oracle import awkward_rows, exact_moments, exact_rows, usable

EXTREME = [
    [],
    [(np.nan, 1.0, 1.0), (1.0, np.inf, 1.0), (1.0, 1.0, 0.0)],
    [(1e50, -1e50, 1e30)],
    [(1e-30, 2e-30, 1e-30)] * 3,
    [(0.0, 0.0, 1.0)] * 2,
]


def state_of(rows):
    if not rows:
        return empty_states(1)
    values = Values(*np.array(rows).T.copy())
    return reduce_rows(np.zeros(len(rows), np.int64), np.zeros(len(rows), np.int32), values).states


def merged(a, b):
    total = a.copy()
    merge_into(total, b)
    return total


def assert_holds(state, rows, moments):
    assert state["n"] == len(exact_rows(rows))
    assert state["skipped"].sum() == sum(not usable(*row) for row in rows)
    assert np.isfinite(as_floats(state)).all()
    for name, (expected, size) in moments.items():
        assert abs(state[name][0] - expected) <= 1e-10 * size + 1e-280, name


def some_sets(rng):
    """Three cuts of one stream, or of three; now and then one is an extreme."""
    rows = awkward_rows(rng, 24)
    first, second = np.sort(rng.integers(0, 25, 2))
    sets = [rows[:first], rows[first:second], rows[second:]]
    if rng.random() < 0.3:
        sets = [awkward_rows(rng, rng.integers(0, 9)) for _ in sets]
    return [EXTREME[rng.integers(len(EXTREME))] if rng.random() < 0.2 else each for each in sets]


@pytest.mark.parametrize("seed", range(80))
def test_any_grouping_and_order_of_merges_gives_the_exact_moments(seed):
    sets = some_sets(np.random.default_rng(seed))
    rows = [row for each in sets for row in each]
    moments = exact_moments(rows) if exact_rows(rows) else {}
    a, b, c = map(state_of, sets)
    one_by_one = reduce(merged, [state_of([row]) for row in rows], empty_states(1))
    for state in (
        state_of(rows),
        merged(merged(a, b), c),
        merged(a, merged(b, c)),
        merged(merged(c, a), b),
        one_by_one,
    ):
        assert_holds(state, rows, moments)


@pytest.mark.parametrize("seed", range(40))
def test_the_empty_state_changes_nothing(seed):
    for state in map(state_of, some_sets(np.random.default_rng(seed))):
        for other in (merged(state, empty_states(1)), merged(empty_states(1), state)):
            for name, expected in figures_of(state).items():
                assert figures_of(other)[name] == pytest.approx(expected, rel=1e-14, abs=0, nan_ok=True), name


@pytest.mark.parametrize("seed", range(2))
def test_moments_of_several_blocks(seed):
    rows = awkward_rows(np.random.default_rng(seed), 1100, weighted=False)
    assert_holds(state_of(rows), rows, exact_moments(rows))


def test_the_fields_of_the_first_format_keep_their_places():
    first = """n weight weight_low y_mean y_mean_low ss_tot ss_tot_low ss_res ss_res_low p_mean p_mean_low e_mean
        e_mean_low typical_weight dp2 de2 dy_dp dp_de abs_e dy3 dy4 e4 e2_dy e2_dy2 predictions repeats
        pooled_repeats skipped"""
    assert [STATE.fields[name][1] for name in first.split()] == list(range(0, 28 * 8, 8))
    assert STATE["skipped"].shape == (6,)
