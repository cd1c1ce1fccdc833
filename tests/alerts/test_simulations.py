"""Smaller runs of the simulations whose results are in the docs."""

import pytest

from benchmarks import simulations


@pytest.mark.parametrize("correlation", [0, 0.8])
def test_drift_is_caught_and_steady_windows_are_left_alone(correlation):
    false_in_1000, caught = simulations.drift_rates(simulations.our_alarms, correlation, 100, seed=1)
    assert false_in_1000 < 1
    assert caught >= 0.95


@pytest.mark.parametrize("fault", simulations.FAULTS)
@pytest.mark.slow
def test_planted_faults_are_named(fault):
    assert simulations.named_rightly(fault, 40, seed=1) >= (0.85 if fault == "none" else 0.95)
