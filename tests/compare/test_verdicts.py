"""`r2stream compare`, and alerts on skill."""

import numpy as np
import polars as pl
import pytest

from r2stream import InputError, Monitor
from tests.simulation.peeking import Pair, first_verdicts, rows_against_diebold_mariano, untrue_verdicts
from tests.support.command import r2stream
from tests.support.oracle import START_S


@pytest.mark.parametrize("pair", [Pair(0), Pair(0.8, kind="losses")])
def test_peeking_seldom_finds_a_winner_between_equals(pair):
    assert np.mean(first_verdicts(pair, 200, 40, 50)[0] != 0) <= 0.05


def test_errors_that_last_a_day_count_as_days():
    assert np.mean(first_verdicts(Pair(0, kind="daily"), 100, 24 * 8, 40, first_look=24 * 7)[0] != 0) <= 0.05


def test_a_verdict_after_a_few_days_is_true_of_those_days():
    assert untrue_verdicts(100, 72, 40) <= 0.05


def test_a_twentieth_is_found_in_three_times_the_rows_of_a_fixed_test():
    (_, at_four_fifths), _ = rows_against_diebold_mariano(Pair(0.8, ratio=0.95), 100, 40)
    assert at_four_fifths <= 3


def cities(spreads, count=6000):
    """The old model's errors have a spread of 1, and the new one's these."""
    rng = np.random.default_rng(0)
    city, y = rng.choice(list(spreads), count), rng.normal(50, 10, count)
    rows = {
        "ts": START_S + 60 * np.arange(count),
        "city": city,
        "y_true": y,
        "old": y + rng.normal(size=count),
    }
    return pl.DataFrame(rows | {"new": y + rng.normal(size=count) * [spreads[each] for each in city]})


def test_it_names_where_the_winner_loses(state):
    with Monitor("ts", "1h", by="city", y_pred=["old", "new"], state=state) as monitor:
        monitor.update(cities({"Oslo": 0.4, "Rome": 0.4, "Bern": 1.0, "Riga": 1.3}))
    overall, *segments = r2stream("compare", state).results
    assert (overall["predictor"], overall["against"], overall["verdict"]) == ("new", "old", "better")
    assert overall["sentence"].startswith("new is better than old: its squared error is 2")
    assert "But it is worse for city=Riga (skill -0." in overall["sentence"]
    verdicts = {each["city"]: each["verdict"] for each in segments}
    assert verdicts == {"Bern": "undecided", "Oslo": "better", "Riga": "worse", "Rome": "better"}
    assert all(each["skill_low"] < each["skill"] < each["skill_high"] for each in segments)
    (only,) = r2stream("compare", state, "--pooled", "--where", "city=Riga").results
    assert only["verdict"] == "worse"


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        (lambda rows: rows[:99], "undecided"),
        (lambda rows: rows.with_columns(ts=START_S), "undecided"),
        (lambda rows: rows.with_columns(new="old"), "undecided"),
        (lambda rows: rows.with_columns(new=None), "undecided"),
        (lambda rows: rows.with_columns(new="y_true"), "better"),
        (lambda rows: rows.with_columns(old="y_true"), "worse"),
        (lambda rows: pl.concat([rows, rows[:1].with_columns(ts=pl.lit(4_000_000_000, pl.Int64))]), "better"),
        (lambda rows: rows.with_columns(new=pl.when(ts=START_S).then(1e6).otherwise("new")), "undecided"),
    ],
    ids=["few", "one time", "same", "absent", "perfect", "perfect baseline", "wild time", "wild row"],
)
def test_edges(change, verdict):
    with Monitor("ts", "1h", y_pred="old", baseline="new") as monitor:
        monitor.update(change(cities({"Oslo": 0.5})).with_columns(pl.col("new").cast(float)))
        (found,) = monitor.compare().to_pylist()
    assert found["verdict"] == {"better": "worse", "worse": "better"}.get(verdict, verdict)


@pytest.mark.parametrize("is_join", [False, True])
def test_dependent_rows_with_no_time_seldom_get_a_verdict_between_equals(is_join):
    own, other = Pair(0.8, kind="losses").errors(np.random.default_rng(0), 2000, streams := 100)
    verdicts = []
    for stream in range(streams + 1):
        errors = own[:, stream] if stream < streams else 0.7 * own[:, 0]
        rows = {
            "id": np.arange(2000),
            "y_true": 0 * errors,
            "y_pred": errors,
            "b": other[:, stream % streams],
        }
        with Monitor(baseline="b", id="id" if is_join else None) as monitor:
            for add in (monitor.add_predictions, monitor.add_labels) if is_join else (monitor.update,):
                add(rows)
            verdicts += monitor.compare()["verdict"].to_pylist()
    assert verdicts.pop() == "better" and verdicts.count("undecided") >= 0.97 * streams


@pytest.mark.parametrize(("count", "is_short"), [(3000, True), (11_000, False)])
def test_a_verdict_on_less_than_a_week_says_so(count, is_short):
    with Monitor("ts", "1h", y_pred=["old", "new"]) as monitor:
        monitor.update(cities({"Oslo": 0.5}, count))
        (sentence,) = monitor.compare()["sentence"].to_pylist()
    assert ("the range is only 2d" in sentence) == is_short


def test_a_state_without_a_baseline_says_so():
    with Monitor(y_pred="old") as monitor, pytest.raises(InputError, match="baseline"):
        monitor.update(cities({"Oslo": 1}))
        monitor.compare()


@pytest.mark.parametrize(
    ("spread", "has_baseline", "said"),
    [(0.95, True, None), (1.3, True, "FIRING skill<0"), (0.5, False, "of 1,440 rows have a baseline")],
)
def test_alerts_on_skill_and_on_a_baseline_that_stops(tmp_path, spread, has_baseline, said):
    rows = cities({"Oslo": spread})
    rows.with_columns(old=pl.when(has_baseline | (pl.col("ts") < START_S + 86_400)).then("old")).write_csv(
        tmp_path / "rows.csv"
    )
    flags = ["--y-pred", "new", "--time", "ts", "--window", "1d", "--alert", "skill<0", "--alert", "r2<0.5"]
    stderr = r2stream("run", tmp_path / "rows.csv", *flags, "--baseline", "old").stderr
    assert said in stderr if said else "FIRING" not in stderr


def test_one_wild_baseline_does_not_hide_an_incident(tmp_path):
    rows = cities({"Oslo": 2}, 2000).with_columns(
        old=pl.when(pl.col("ts") % 36_000 != START_S % 36_000).then("old").otherwise(-9999)
    )
    rows.write_csv(tmp_path / "rows.csv")
    flags = ["--y-pred", "new", "--baseline", "old", "--time", "ts", "--window", "10h", "--alert", "skill<0"]
    assert "one wild value" in r2stream("run", tmp_path / "rows.csv", *flags).stderr


def test_rules_on_skill_pass_over_the_champion(tmp_path):
    cities({"Oslo": 0.5}).write_csv(tmp_path / "rows.csv")
    command = [
        "run",
        tmp_path / "rows.csv",
        "--y-pred",
        "old",
        "--y-pred",
        "new",
        "--time",
        "ts",
        "--window",
        "2d",
    ]
    assert "FIRING" not in r2stream(*command, "--alert", "skill<0.1", "--fail-if", "skill<0.1").stderr
    assert "predictor=old" not in r2stream(*command, "--fail-if", "skill<0.9", status=3).stderr
