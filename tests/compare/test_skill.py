"""Skill against a baseline, on every path, against exact arithmetic."""

import pickle
from collections import defaultdict
from fractions import Fraction

import numpy as np
import polars as pl
import pytest

from r2stream import DecayedR2, InputError, Monitor, OnlineR2, RollingR2, StateError, windowed_r2
from r2stream.run.merge import merge_states
from tests.support.command import r2stream, write_lines
from tests.support.oracle import START_S, assert_r2, awkward_rows, exact_skill, shared
from tests.support.served import served


def rows_with_baselines(seed, count):
    """(y, ŷ, w, b)"""
    rng = np.random.default_rng(seed)
    rows = np.array(awkward_rows(rng, count))
    b = np.roll(rows[:, 0], 1)
    b[rng.random(count) < 0.1] = rng.choice([np.nan, np.inf, 1e60])
    return [tuple(row) for row in np.column_stack((rows, b)).tolist()]


def check(found, rows):
    get = found.get if isinstance(found, dict) else lambda name: getattr(found, name)
    n, skill = exact_skill(rows)
    assert get("n_compared") == n
    assert_r2(get("skill"), skill)


@pytest.mark.parametrize("seed", range(20))
def test_accumulators_and_tables_are_exact(seed):
    rows = rows_with_baselines(seed, [2, 9, 300, 2100][seed % 4])
    y, p, w, b = map(np.array, zip(*rows, strict=True))
    many, singly, rolling = OnlineR2(), OnlineR2(), RollingR2(7)
    many.update_many(y, p, w, baseline=b)
    for row in rows:
        for each in (singly, rolling):
            each.update(*row[:3], baseline=row[3])
    check(many.report(), rows)
    check(singly.report(), rows)
    check(rolling.report(), rows[-7:])
    check(pickle.loads(pickle.dumps(many.merge(singly))).report(), rows * 2)
    check(
        windowed_r2({"y_true": y, "y_pred": p, "w": w, "b": b}, weight="w", baseline="b").to_pylist()[0], rows
    )


@pytest.mark.parametrize("make", [OnlineR2, lambda: RollingR2(4), lambda: DecayedR2(1)])
def test_rows_without_a_baseline_keep_their_places(make):
    rows = [(1, 2, None), (5, 3, 1), (2, 3, None), (7, 4, 6), (3, 3, 5), (1, 0, None), (4, 4, None)]
    whole, parts = make(), [make(), make(), make()]
    for number, (y, p, b) in enumerate(rows):
        whole.update(y, p, baseline=b)
        parts[(number > 0) + (number > 4)].update_many([y], [p], baseline=None if b is None else [b])
    fades = isinstance(whole, DecayedR2)
    weighted = [(y, p, Fraction(2**number if fades else 1), b) for number, (y, p, b) in enumerate(rows)]
    for each in (whole, parts[0].merge(parts[1]).merge(parts[2])):
        check(each.report(), weighted[-4:] if isinstance(whole, RollingR2) else weighted)


def test_several_outputs_and_bad_baselines():
    both = OnlineR2()
    both.update([1, 10], [2, 10], baseline=[3, 12])
    both.update_many([[2, 20]], [[2, 21]], baseline=0)
    assert [report.skill for report in both.report()] == pytest.approx([1 - 1 / 8, 1 - 1 / 404])
    one = OnlineR2()
    one.update(1, 2, baseline=3)
    for bad in ("3", [1, 2]):
        with pytest.raises(InputError, match="baseline"):
            one.update(1, 2, baseline=bad)
    assert (one.report().n, one.report().n_compared) == (1, 1)


def traffic(count=3000, seed=0):
    rng = np.random.default_rng(seed)
    y = 1e9 + rng.normal(0, 10, count)
    columns = {"id": np.arange(count), "ts": START_S + rng.integers(0, 1200, count), "y_true": y}
    columns |= {
        name: y + rng.normal(0, spread, count) for name, spread in (("old", 4), ("new", 3), ("naive", 5))
    }
    frame = pl.DataFrame(columns | {"city": rng.choice(list("abc"), count)})
    missing = {name: pl.when(pl.lit(rng.random(count) > 0.1)).then(name) for name in ("old", "new", "naive")}
    return frame.with_columns(**missing)


def check_windows(table, frame, baseline="naive", predictors=("old", "new"), by="city"):
    found = table.to_pylist()
    assert {result["predictor"] for result in found} == set(predictors)
    for result in found:
        start, end = (result[edge].timestamp() for edge in ("window_start", "window_end"))
        own = frame.filter(
            pl.col("ts").is_between(start, end, "left"), pl.col(by) == result[by] if by else True
        )
        check(result, own.select("y_true", pl.col(result["predictor"]).alias("p"), w=1, b=baseline).rows())


SETTINGS = {"time": "ts", "window": "10m", "step": "5m", "by": "city", "y_pred": ["old", "new"]}


@pytest.mark.parametrize("is_sorted", [False, True])
def test_each_predictor_is_scored_as_if_alone(is_sorted):
    frame = traffic().sort("ts") if is_sorted else traffic()
    table = windowed_r2(frame, baseline="naive", **SETTINGS)
    check_windows(table, frame)
    alone = pl.from_arrow(windowed_r2(frame, **SETTINGS | {"y_pred": "new"}))
    own = pl.from_arrow(table).filter(predictor="new").select(alone.columns)
    assert own.equals(alone)
    check_windows(windowed_r2(frame, **SETTINGS), frame, baseline="old")


def test_stored_rolled_up_and_merged_and_the_interval_ignores_order(tmp_path):
    frame, states = traffic(), [tmp_path / "a.db", tmp_path / "b.db"]
    for state, part in zip(states * 2, frame.iter_slices(750), strict=True):
        with Monitor(state=state, baseline="naive", **SETTINGS) as monitor:
            monitor.update(part)
            pooled, tally = monitor.query("10m", by=[]), monitor.counts
    check_windows(pooled, pl.concat([frame[750:1500], frame[2250:]]), by=None)
    assert tally["rows.read"] == 3000 == tally["rows.counted"] + tally["rows.rejected.null"]
    merge_states(states, merged := tmp_path / "all.db")
    found = r2stream("query", merged, "--window", "10m").results
    expected = windowed_r2(frame.sort("ts"), baseline="naive", **SETTINGS)
    for name in ("skill", "skill_low", "skill_high"):
        assert [result[name] for result in found] == pytest.approx(expected[name].to_pylist(), rel=1e-9)
    with served(merged) as client:
        assert 'r2stream_skill{city="a",predictor="new"} 0.' in client.get("/metrics").text
        (line,) = client.get("/api/series").json()["lines"]
        assert line["select"] == {"predictor": "old"} and 0 < line["skill"][-1] < 1
        for view in ("explain", "segments"):
            client.get(f"/api/{view}").raise_for_status()
    with pytest.raises(StateError, match=r"--baseline naive|baseline="):
        Monitor(state=states[0], **SETTINGS)


@pytest.mark.parametrize("spill_rows", [200, 10**6])
@pytest.mark.parametrize("labels_first", [False, True])
def test_through_a_join_with_corrections(state, spill_at, spill_rows, labels_first):
    spill_at(spill_rows)
    frame, settings = traffic(1500), SETTINGS | {"id": "id", "baseline": "naive", "state": state}
    wrong = frame.select("id", pl.col("y_true") + (pl.col("id") % 50 == 0))
    calls = [("add_predictions", frame.drop("y_true")), ("add_labels", wrong)][:: -1 if labels_first else 1]
    for name, rows in (*calls, ("add_labels", frame.filter(pl.col("id") % 50 == 0))):
        with Monitor(**settings) as monitor:
            getattr(monitor, name)(rows)
    with Monitor(**settings) as monitor:
        check_windows(monitor.query("10m"), frame)
        first = monitor.compare().to_pylist()[0]
    assert (first["predictor"], first["against"]) == ("new", "old")
    check(first, frame.select("y_true", "new", w=1, b="old").rows())


@pytest.mark.parametrize("seed", range(6))
def test_a_shadow_models_records_in_any_order(state, spill_at, seed):
    """Each has its own version and clock. A horizon must match."""
    spill_at([150, 10**6][seed % 2])
    rng, frame = np.random.default_rng(seed), traffic(600, seed).with_columns(horizon=pl.col("id") % 2)
    frame = frame.with_columns(pl.col("id") // 2, pl.col("y_true").first().over(pl.col("id") // 2))
    sides = [
        frame.drop_nulls(name).select(
            "id", "horizon", ts=pl.col("ts") + late, y_pred=name, model=pl.lit(name), version=late
        )
        for late, name in enumerate(("old", "new"))
    ]
    calls = [("add_predictions", part) for side in sides for part in side.iter_slices(200)]
    calls += [("add_labels", part) for part in frame.select("id", "y_true").iter_slices(200)]
    with Monitor(
        "ts", "5m", by=["version", "horizon"], id="id", baseline="model=old", state=state
    ) as monitor:
        for number in rng.permutation(len(calls)):
            getattr(monitor, calls[number][0])(calls[number][1])
        found = monitor.query(where="model=new", by="horizon").to_pylist()
        old, new = sorted(monitor.query(by=[]).to_pylist(), key=lambda each: each["model"] == "new")
    check(new, frame.select("y_true", "new", w=1, b="old").rows())
    assert old["skill"] == 0 and len(found) == 2
    for result in found:
        check(result, frame.filter(horizon=result["horizon"]).select("y_true", "new", w=1, b="old").rows())


def test_records_that_hold_their_own_labels_need_no_second_source(tmp_path):
    frame = traffic(300).drop_nulls()
    long = frame.unpivot(["old", "new"], index=["id", "y_true"], variable_name="model", value_name="y_pred")
    long.write_csv(tmp_path / "log.csv")
    new, old = r2stream("run", tmp_path / "log.csv", "--id", "id", "--baseline", "model=old").results
    check(new, frame.select("y_true", "new", w=1, b="old").rows())
    assert old["skill"] == 0


def test_a_baseline_that_is_mistyped_is_named(tmp_path):
    frame = traffic(30).rename({"new": "y_pred"})
    with pytest.raises(InputError, match=r'no field "niave".*naive'):
        windowed_r2(frame, baseline="niave")
    done = r2stream("run", write_lines(tmp_path / "rows.jsonl", frame.to_dicts()), "--baseline", "niave")
    assert "Check --baseline niave" in done.stderr
    assert done.results[0]["n"] == frame["y_pred"].count()


def test_lists_with_a_baseline_that_may_be_missing():
    rows = {"y_true": [[1, 2], [3, 5]], "y_pred": [[1, 3], [3, 4]], "b": [[0, 0], None]}
    found = windowed_r2(rows, baseline="b", outputs="u,v").to_pylist()
    assert [(each["n"], each["n_compared"], each["skill"]) for each in found] == [(2, 1, 1), (2, 1, 0.75)]


def test_the_limit_on_segments_takes_all_predictors_or_none():
    with Monitor(**SETTINGS | {"max_segments": 5}) as monitor:
        with pytest.raises(InputError, match="more than 5 segments"):
            monitor.update(traffic(100))
        frame = traffic(100).filter(pl.col("city") != "a")
        check_windows(monitor.update(frame), frame, baseline="old")


@pytest.mark.parametrize("correlation", [0.0, 0.8])
def test_the_paired_interval_covers(correlation):
    rng, streams, count = np.random.default_rng(0), 400, 1000
    noise = rng.normal(size=(3, count, streams))
    for row in range(1, count):
        noise[:, row] = correlation * noise[:, row - 1] + (1 - correlation**2) ** 0.5 * noise[:, row]
    shared_error, own, other = noise.reshape(3, -1)
    rows = {"stream": np.tile(np.arange(streams), count), "ts": START_S + np.arange(count).repeat(streams)}
    rows |= {"y_true": 0 * own, "y_pred": 3 * shared_error + own, "b": 3 * shared_error + 1.5 * other}
    found = pl.from_arrow(windowed_r2(rows, "ts", by="stream", baseline="b"))
    truth = 1 - 10 / 11.25
    assert 0.9 <= ((found["skill_low"] < truth) & (truth < found["skill_high"])).mean() <= 0.995


def test_the_flights_give_their_published_figures(state):
    folder = shared("data/flights")
    flags = "--id id --y-true air_time --y-pred champion --y-pred challenger --baseline last_flight --time ts"
    flags += " --window 1mo --timezone America/New_York"
    done = r2stream(
        "run",
        folder / "predictions.parquet",
        "--labels",
        folder / "labels.parquet",
        *flags.split(),
        "--state",
        state,
    )
    months = defaultdict(dict)
    for result in done.results:
        months[result["window_start"][:7]][result["predictor"]] = [
            result[name] for name in ("n", "r2", "wape", "skill")
        ]
    february = [23_611, 0.9859684245436312, 0.05261763248232305, -0.3723899262069146]
    july = [28_293, 0.9454743255835405, 0.11559212917719228, -3.9799144872175054]
    assert months["2013-02"]["champion"] == pytest.approx(february, rel=1e-11)
    assert months["2013-07"]["champion"] == pytest.approx(july, rel=1e-11)
    found = r2stream("compare", state, "--since", "2013-07-01").results[0]
    assert (found["verdict"], found["skill"]) == ("better", pytest.approx(0.7500240589097751, rel=1e-11))
    found = r2stream("compare", state, "--until", "2013-03-01").results[0]
    assert (found["verdict"], found["skill"]) == ("undecided", 0)


def test_a_shadow_is_compared_only_with_one_clear_record():
    records = [
        (1, "old", "1", "x", 3),
        (1, "old", "1", "y", 30),
        (1, "new", "2", "x", 2),
        (1, "new", "2", "y", 2),
    ]
    records += [(2, "old", "1", "x", 5), (2, "old", "0", "x", 7), (2, "new", "2", "x", 1)]
    names = ("id", "model", "version", "car_model", "y_pred")
    with Monitor(by=["version", "car_model"], id="id", baseline="model=old") as monitor:
        monitor.add_predictions(pl.DataFrame(records, names, orient="row"))
        monitor.add_labels({"id": [1, 2], "y_true": [0, 0]})
        found = monitor.query(where="model=new").to_pylist()
        assert monitor.compare()["scope"].to_pylist() == ["overall", "segment", "segment"]
    assert [(each["n_compared"], each["skill"]) for each in found] == [(1, 1 - 4 / 9), (1, 1 - 4 / 900)]


@pytest.mark.parametrize("by_call", [False, True])
def test_an_id_that_recurs_is_scored_against_each_records_own_true_value(tmp_path, state, spill_at, by_call):
    spill_at(300)
    frame = traffic(900).drop_nulls().with_row_index("number")
    frame = frame.with_columns(id=pl.col("number") % 3, ts=START_S + 60 * pl.col("number"))
    long = frame.unpivot(
        ["old", "new"], index=["id", "ts", "y_true"], variable_name="model", value_name="y_pred"
    )
    long = long.with_columns(pl.col("ts") + (pl.col("model") == "new"), kind=pl.lit("live"))
    long = pl.concat([long, long.with_columns(y_true=-1.0, kind=pl.lit("test"))], how="vertical_relaxed")
    settings = {"id": "id", "time": "ts", "window": "1h", "baseline": "model=old", "where": "kind=live"}
    (tmp_path / "log").mkdir()
    for number, part in enumerate(long.sample(fraction=1, shuffle=True, seed=0).iter_slices(1000)):
        part.write_csv(tmp_path / f"log/{number}.csv")
        if by_call:
            with Monitor(state=state, **settings) as monitor:
                list(monitor.consume(str(tmp_path / "log")))
        else:
            r2stream("run", tmp_path / "log", "--state", state, *(f"--{k}={v}" for k, v in settings.items()))
    (new,) = r2stream("query", state, "--where", "model=new").results
    check(new, frame.select("y_true", "new", w=1, b="old").rows())
    assert r2stream("compare", state).results[0]["skill_low"] is not None


@pytest.mark.parametrize("seed", range(3))
def test_a_record_whose_peer_is_missing_is_not_compared_with_another_days(tmp_path, state, spill_at, seed):
    """True values are small counts, so those of two days often agree."""
    spill_at(200)
    rng, count = np.random.default_rng(seed), 600
    y, number = rng.integers(0, 3, count), np.arange(count)
    frame = pl.DataFrame({"id": number % 60, "ts": START_S + 86_400 * (number // 60), "y_true": y + 0.0})
    frame = frame.with_columns(old=y + rng.normal(size=count), new=y + rng.normal(size=count))
    frame = frame.with_columns(old=pl.when((rng.random(count) < 0.8) & (number < 480)).then("old"))
    long = frame.unpivot(
        ["old", "new"], index=["id", "ts", "y_true"], variable_name="model", value_name="y_pred"
    )
    long = long.drop_nulls().with_columns(pl.col("ts") + (pl.col("model") == "new"))
    with Monitor("ts", "1d", id="id", baseline="model=old", state=state) as monitor:
        for number, part in enumerate(long.sample(fraction=1, shuffle=True, seed=seed).iter_slices(250)):
            part.write_csv(tmp_path / f"{number}.csv")
            list(monitor.consume(str(tmp_path / "*.csv")))
        (new,) = monitor.query(where="model=new").to_pylist()
    check(new, frame.select("y_true", "new", w=1, b="old").rows())


def test_a_baselines_failed_record_gives_way_to_its_retry():
    rows = {
        "id": [1] * 3,
        "ts": [START_S, START_S, START_S + 1],
        "model": ["new", "old", "old"],
        "y_pred": [1, None, 2],
    }
    with Monitor("ts", "1d", id="id", baseline="model=old") as monitor:
        monitor.add_labels({"id": [1], "y_true": [0]})
        monitor.add_predictions(rows)
        assert monitor.query(where="model=new")["skill"].to_pylist() == [0.75]


def test_without_a_time_such_an_id_is_refused(tmp_path):
    rows = [
        {"id": "oslo", "day": day, "model": model, "y_true": day, "y_pred": day + error}
        for day in range(5)
        for model, error in (("old", 2), ("new", 1))
    ]
    command = ["run", write_lines(tmp_path / "log.jsonl", rows), "--id", "id", "--baseline", "model=old"]
    assert "Add the field that tells them apart" in r2stream(*command, status=2).stderr
    assert r2stream(*command, "--id", "day", "--by", "day").results[0]["skill"] == 0.75
