"""An explanation is part of an alert, so no features may make it fail."""

import gc
import warnings

import msgspec
import numpy as np
import pytest

from r2stream import Monitor
from r2stream.query.explain import Explainer
from r2stream.query.history import opened_history
from r2stream.query.periods import periods
from tests.simulation.slices import HOUR_S

POOLS = (
    [None],
    ["x"],
    [0],
    [1e308, -1e308, 5e-324, 0.0],
    [np.inf, -np.inf, np.nan, 1.0],
    ["", " ", "1", "01", "1.0", "-", "1e999", "$5", "٣", "--1.0"],
    ['{"a": 1}', '{"a": {"b": [1]}}', "[1]", "{", "plain"],
    [True, False, None],
    ["2026-01-01", "x"],
    list(range(1000)),
    list(np.linspace(-1, 1, 1000)),
)


def odd_rows(rng):
    count = int(rng.choice([70, 200, 900]))
    is_now = np.arange(count) >= count // 2
    rows = {"ts": HOUR_S + 3600 * is_now + rng.integers(0, rng.choice([1, 3600]), count)}
    for name in ("a", "b_id", "c"):
        pools = [POOLS[each] for each in rng.integers(len(POOLS), size=2)[[0, rng.integers(2)]]]
        rows[name] = [pools[int(late)][rng.integers(len(pools[int(late)]))] for late in is_now]
    y = rng.normal(size=count) * rng.choice([1, 1, 1e40, 1e-40])
    is_bad = (
        np.array([str(each) <= str(rows["a"][-1]) for each in rows["a"]])
        if rng.random() < 0.7
        else rng.random(count) < 0.02
    )
    errors = rng.normal(size=count) * rng.choice([0, 0.1, 1]) + rng.choice([3, 1e6]) * (
        is_bad & (is_now == (rng.random() < 0.8))
    )
    weights = rng.choice([[1.0, 1.0], [0.0, 1.0], [1e-30, 1e29]])
    return rows | {"y_true": y, "y_pred": y + errors * y.std(), "w": rng.choice(weights, count)}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("first", range(0, 120, 60))
def test_any_features_give_a_sentence(tmp_path, first):
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        gc.collect()  # What earlier tests left open would be an error here, whenever it was collected.
    slices = 0
    for seed in range(first, first + 60):
        with Monitor("ts", "1h", "10m", state=tmp_path / str(seed), weight="w", explain_by="*") as monitor:
            monitor.update(odd_rows(np.random.default_rng(seed)))
        with opened_history(tmp_path / str(seed)) as history:
            chosen, explainer = history.select({}), Explainer(history)
            spans = periods(history, chosen, since=HOUR_S + 3600, until=HOUR_S + 7200)
            found, moves = (
                explainer.explain(*spans, chosen),
                explainer.tracer.moved_with_predictions(*spans, chosen),
            )
        assert found["sentence"].endswith(".") and msgspec.msgpack.encode([found, moves]), seed
        slices += bool(found["slice"])
    assert slices
