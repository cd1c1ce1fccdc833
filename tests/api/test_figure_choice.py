"""`--figures` and `--transform`."""

import math

import pytest

from r2stream import InputError, Monitor, windowed_r2
from tests.support.command import EXAMPLE_JOB, r2stream
from tests.support.oracle import assert_r2, exact_r2, exact_skill, stream


@pytest.mark.parametrize("figures", ["r2", "rmse, r2_low", ["wape", "skipped", "r2_high,bias"]])
def test_only_those_are_given_and_they_are_the_same(figures):
    rows, settings = stream(2000), {"time": "ts", "window": "10m", "step": "5m", "by": "model"}
    few = windowed_r2(rows, figures=figures, **settings)
    asked = (figures if isinstance(figures, str) else ",".join(figures)).replace(" ", "").split(",")
    assert few.column_names == ["model", "window_start", "window_end", "n", "status", *asked]
    assert few.to_pylist() == windowed_r2(rows, **settings).select(few.column_names).to_pylist()


def test_a_state_keeps_every_figure(state):
    (first, *_) = r2stream(*EXAMPLE_JOB, "--figures", "mae", "--state", state, "--fail-if", "mae>1e6").results
    assert list(first)[3:] == ["n", "status", "mae"]
    found = r2stream("query", state, "--window", "1d", "--figures", "r2_low").results
    assert [each["r2_low"] for each in found] == pytest.approx(
        [each["r2_low"] for each in r2stream(*EXAMPLE_JOB).results]
    )
    assert (
        "add r2 to --figures"
        in r2stream("query", state, "--figures", "mae", "--fail-if", "r2<0", status=2).stderr
    )


@pytest.mark.parametrize(
    ("name", "reason"), [("r3", "There are: n, "), ("skill", "baseline"), ("coverage", "labels")]
)
def test_one_that_cannot_be_given_is_refused(name, reason):
    with pytest.raises(InputError, match=reason):
        windowed_r2(stream(10), figures=name)


@pytest.mark.parametrize("transform", ["log", "log1p"])
def test_a_transform_applies_to_all_but_the_weight(transform):
    rows = [
        (3, 2.5, 1, 4),
        (40, 55, 2, 3),
        (0.5, 0.25, 3, -7),
        (900, 1000, 4, 40),
        (7, -1, 1, 1),
        (None, 2, 1, 1),
    ]
    table = dict(zip(("y_true", "y_pred", "w", "b"), zip(*rows, strict=True), strict=True)) | {"id": range(6)}
    log = getattr(math, transform)
    scaled = [(log(y), log(p), w, log(b) if b > 0 else None) for y, p, w, b in rows[:4]]
    settings = {"weight": "w", "baseline": "b", "transform": transform}
    with Monitor(id="id", **settings) as monitor:
        monitor.add_predictions(table)
        (joined,) = monitor.add_labels(table).to_pylist()
    (plain,) = windowed_r2(table, **settings).to_pylist()
    assert (plain["skipped_nan"], plain["skipped_null"]) == (1, 1)
    for found in (plain, joined):
        assert_r2(found["r2"], exact_r2(row[:3] for row in scaled))
        assert_r2(found["skill"], exact_skill(scaled)[1])
