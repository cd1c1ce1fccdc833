"""The slice behind a change, and the features that moved."""

import polars as pl
import pytest

from r2stream import Monitor
from tests.simulation.slices import HOUR_S, named_falsely, named_rightly, rows_of
from tests.support.command import r2stream
from tests.support.deliveries import BIKE, IS_NOW, deliveries, explained
from tests.support.oracle import shared


@pytest.mark.parametrize("conditions", [1, 2])
def test_random_slices_and_their_causes_are_named(conditions):
    assert named_rightly(range(12), conditions, rows_an_hour=1500)[1] >= 11 / 12


@pytest.mark.parametrize(("fault", "errors"), [("larger", "uneven"), ("bias", "heavy"), ("scale", "normal")])
def test_a_change_that_is_everywhere_names_no_slice(fault, errors):
    assert named_falsely(range(6), fault, errors=errors, rows_an_hour=1500) == 0


def test_figures_are_exact_while_every_row_is_kept():
    rows = deliveries(600, shift=6 * BIKE)
    found = explained(rows)
    losses = rows.with_columns(loss=(pl.col("y_true") - pl.col("y_pred")) ** 2, inside=BIKE)
    now, before = losses.filter(IS_NOW), losses.filter(~IS_NOW)
    usual = before["loss"].mean()
    held = [((each["loss"] - usual) * each["inside"]).mean() for each in (now, before)]
    assert found["slice"] == [{"field": "vehicle", "op": "=", "value": "bike"}]
    assert found["slice_figures"] == {
        "change_share": pytest.approx((held[0] - held[1]) / (now["loss"].mean() - usual)),
        "row_share": pytest.approx(now["inside"].mean()),
        "reference_row_share": pytest.approx(before["inside"].mean()),
        "cause": "bias",
        "trend": "worse",
        "rmse": pytest.approx(now.filter(BIKE)["loss"].mean() ** 0.5),
        "reference_rmse": pytest.approx(before.filter(BIKE)["loss"].mean() ** 0.5),
        "bias": pytest.approx(now.filter(BIKE).select(pl.col("y_pred") - pl.col("y_true")).mean().item()),
        "estimated": False,
    }
    assert "vehicle=bike, where predictions run" in found["sentence"] and "estimated" not in found["sentence"]


def test_figures_from_a_sample_are_close_and_marked():
    rows = deliveries(40_000, shift=6 * BIKE)
    found = explained(rows)
    assert found["slice_figures"]["row_share"] == pytest.approx(rows.select(BIKE.mean()).item(), rel=0.15)
    assert found["slice_figures"]["bias"] == pytest.approx(6, rel=0.05)
    assert found["slice_figures"]["estimated"] and "an estimated" in found["sentence"]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        (pl.col("km") >= 8, [("km", ">=", 8)]),
        (pl.col("km").is_between(2, 3), [("km", ">=", 2), ("km", "<=", 3)]),
        (pl.col("rating").is_null(), [("rating", "is missing", None)]),
        (pl.col("zone").is_in([3, 11]), [("zone", "in", [3, 11])]),
        (
            (pl.col("vehicle") == "car") & (pl.col("city") == "Oslo"),
            [("city", "=", "Oslo"), ("vehicle", "=", "car")],
        ),
    ],
)
def test_each_kind_of_condition_also_with_a_segments_field(where, expected):
    found = explained(deliveries(3000, shift=5 * where), by="city")
    assert [tuple(each.values()) for each in found["slice"]] == expected
    assert (found["began"], found["ended"]) == (found["period"]["start"], None)


def test_a_slice_that_only_grew_and_one_that_is_new():
    rows = deliveries(3000)
    hard = rows.with_columns(pl.col("y_pred") + BIKE * 4 * (pl.col("y_pred") - pl.col("y_true")))
    grown = explained(hard.filter(IS_NOW | ~BIKE | (pl.col("id") % 6 == 0)))
    assert (grown["cause"], grown["slice_figures"]["trend"]) == ("mix", "grew")
    new = explained(hard.filter(IS_NOW | ~BIKE))
    assert (new["slice"], new["slice_figures"]["trend"]) == (grown["slice"], "new")
    assert new["moved_features"][0]["value"] == "bike"


def test_a_recovery_is_traced_too():
    found = explained(deliveries(2000).with_columns(pl.col("y_pred") + 6 * (BIKE & ~IS_NOW)))
    assert (found["slice"][0]["value"], found["slice_figures"]["trend"]) == ("bike", "better")
    assert found["slice_figures"]["reference_rmse"] > 5 > found["slice_figures"]["rmse"]


@pytest.mark.parametrize("name", ["customer_id", "token"])
def test_an_id_is_never_the_answer(name):
    is_bot = IS_NOW & (pl.col("id") % 5 == 0)
    rows = deliveries(3000, shift=5 * is_bot)
    rows = rows.with_columns(
        pl.when(is_bot).then(pl.lit("c7")).otherwise(pl.format("c{}", pl.col("id") // 2)).alias(name)
    )
    found = explained(rows)
    assert found["slice"] is None and f"Not searched: {name} (an id)" in found["sentence"]


def test_a_counter_or_a_clock_does_not_pass_for_the_cause_of_a_late_start():
    rows = deliveries(3000, shift=4 * (pl.col("ts") >= HOUR_S + 4 * 3600 + 2400))
    clock = pl.from_epoch("ts")
    found = explained(rows.with_columns(n=pl.col("id") + 0.5, at=clock, minute=clock.dt.minute()), step="5m")
    assert (found["cause"], found["slice"], found["moved_features"]) == ("bias", None, [])


def test_a_column_of_residuals_explains_nothing():
    error = pl.col("y_true") - pl.col("y_pred")
    rows = deliveries(2000, shift=4 * BIKE).select(
        pl.all(), residual=error, ape=error.abs() / pl.col("y_true")
    )
    assert (
        explained(rows.select("residual", "ape", pl.exclude("residual", "ape")))["slice"][0]["value"]
        == "bike"
    )
    assert explained(rows.drop("vehicle"))["slice"] is None


@pytest.mark.parametrize("wild", [300, 9999])
@pytest.mark.parametrize("row", [100, 14_000])
def test_one_wild_label_in_either_period_hides_no_slice(wild, row):
    rows = deliveries(3000, shift=6 * (pl.col("vehicle") == "van"))
    is_wild = pl.col("id") == rows.filter(BIKE, pl.col("id") > row)["id"][0]
    found = explained(rows.with_columns(y_true=pl.when(is_wild).then(wild).otherwise("y_true")), step="10m")
    assert (found["slice"][0]["value"], found["slice_figures"]["cause"]) == ("van", "bias")
    assert " off by " in found["sentence"] or (row, wild) == (100, 300)


@pytest.mark.parametrize(
    ("values", "broken"),
    [
        (list(range(200)), [7, 19, 33]),
        ([f"{number:05}" for number in range(2100, 2160)], ["02139"]),
        (["1.1", "1.10", "1.2", "1.9"], ["1.10"]),
        ([str(2**53 + number) for number in range(6)], [str(2**53 + 3)]),
        (["NA", "NO", "SE", None], ["NA"]),
        ([*["acme"] * 2000, *(f"m{number}" for number in range(13_000))], ["acme"]),
    ],
    ids=["stores", "zips", "versions", "long numbers", "Namibia", "one among many"],
)
def test_codes_are_told_apart(values, broken):
    rows = deliveries(3000).with_columns(code=pl.Series(values).sample(15_000, with_replacement=True, seed=0))
    (found,) = explained(
        rows.with_columns(pl.col("y_pred") + 15 * (IS_NOW & pl.col("code").is_in(broken).fill_null(False)))
    )["slice"]
    assert found["value"] == (broken if len(broken) > 1 else broken[0])


@pytest.mark.parametrize("step", ["1h", "5m"])
@pytest.mark.parametrize("is_everywhere", [True, False])
def test_a_passing_fault_is_not_blamed_on_what_follows_the_clock(step, is_everywhere):
    minute = pl.col("ts") // 60 % 60
    rows = deliveries(
        3000, shift=6 * (minute.is_between(25, 34) & (BIKE | is_everywhere)) * (2 - is_everywhere)
    )
    found = explained(
        rows.with_columns(minute=minute, warmth=pl.col("km") / 50 - (minute - 30).abs()), step=step
    )
    assert (found["cause"], [each["value"] for each in found["slice"] or ()]) == (
        "bias",
        ["bike"] * (not is_everywhere),
    )
    assert found["began"][14:16] in ("24", "25") and found["ended"][14:16] in ("34", "35")


def test_what_moves_every_night_is_no_news_and_numbers_that_turn_to_text_are():
    rows = deliveries(300, hours=12, shift=6).with_columns(is_night=pl.col("id") // 300 % 4 == 3)
    rows = rows.with_columns(
        km=pl.when(IS_NOW).then(pl.format("{} km", "km")).otherwise("km"),
        sun=~pl.col("is_night") * pl.col("km"),
    )
    found = explained(rows)
    assert [(each["field"], each["change"]) for each in found["moved_features"]] == [("km", "not_a_number")]
    assert "No slice of the features holds it." in found["sentence"]
    assert found["unsearched"] == {"id": "a counter"}


def test_weights_count():
    """Vans are further off, but weigh next to nothing."""
    is_van = pl.col("vehicle") == "van"
    rows = deliveries(3000, shift=4 * BIKE + 9 * is_van).with_columns(
        w=pl.when(is_van).then(1e-5).otherwise(1)
    )
    assert explained(rows, weight="w")["slice"][0]["value"] == "bike"


def test_a_field_that_was_not_kept_then_is_not_taken_for_missing(state):
    rows = deliveries(1000, shift=5 * BIKE)
    for part, names in ((~IS_NOW, ["km", "vehicle"]), (IS_NOW, ["vehicle", "zone"])):
        with Monitor("ts", "1h", state=state, explain_by=names) as monitor:
            monitor.update(rows.filter(part))
    (found,) = r2stream("explain", state).results
    assert (found["slice"][0]["value"], found["moved_features"]) == ("bike", [])


@pytest.mark.parametrize(
    ("change", "field", "kind", "said"),
    [
        (pl.col("km") * 1000, "km", "unit", "km is about 1,000 times what it was"),
        (
            pl.when(pl.col("id") % 3 > 0).then(pl.col("km")),
            "km",
            "missing",
            "km is missing in 33% of rows, against 0%",
        ),
        (pl.col("km") * 0, "km", "stuck", "km is 0 in 100% of rows"),
        (pl.col("vehicle").replace("van", "VAN"), "vehicle", "new_category", "vehicle has a new value, VAN"),
    ],
)
@pytest.mark.parametrize("is_join", [False, True])
@pytest.mark.slow
def test_prediction_drift_names_what_moved_before_any_label(tmp_path, change, field, kind, said, is_join):
    rows = deliveries(300, hours=12, shift=20).with_columns(y_true=pl.when(pl.col("id") < 900).then("y_true"))
    rows = rows.with_columns(pl.when(pl.col("id") >= 3300).then(change).otherwise(field).alias(field))
    rows.write_parquet(tmp_path / "rows.parquet")
    rows[:900].select("id", "y_true").write_csv(tmp_path / "labels.csv")
    flags = ["--id", "id", "--labels", tmp_path / "labels.csv"] * is_join
    flags += ["--time", "ts", "--window", "1h", "--alert", "r2<0.5", "--state", tmp_path / "state.db"]
    stderr = r2stream("run", tmp_path / "rows.parquet", *flags, "--explain-by", "*").stderr
    (line,) = [each for each in stderr.splitlines() if "FIRING prediction drift" in each]
    assert f"With them, {said}" in line and ";" not in line.partition("With them")[2]
    assert (
        explained(rows.with_columns(y_true=deliveries(300, hours=12)["y_true"]))["moved_features"][0][
            "change"
        ]
        == kind
    )


def test_an_alert_names_the_slice(tmp_path):
    deliveries(1000, shift=9 * BIKE).write_csv(tmp_path / "rows.csv")
    flags = ["--time", "ts", "--window", "1h", "--alert", "r2<0.8", "--explain-by", "vehicle"]
    assert "Most of the change is in vehicle=bike" in r2stream("run", tmp_path / "rows.csv", *flags).stderr


@pytest.mark.parametrize("steps", [("--window", "1mo"), ("--window", "1d", "--step", "1h")])
@pytest.mark.slow
def test_long_flights_are_behind_julys_fall(state, steps):
    folder = shared("data/flights")
    flags = "--id id --y-true air_time --y-pred champion --time ts --timezone America/New_York --explain-by *"
    files = (folder / "predictions.parquet", "--labels", folder / "labels.parquet")
    r2stream("run", *files, *flags.split(), *steps, "--state", state)
    periods = (
        "--since 2013-07-01 --until 2013-08-01 --reference-since 2013-02-01 --reference-until 2013-03-01"
    )
    (found,) = r2stream("explain", state, *periods.split()).results
    assert [(each["field"], each["op"]) for each in found["slice"]] == [("distance", ">=")]
    assert found["cause"] == "bias" and 0.1 < rows_of(pl.read_parquet(files[0]), found["slice"]).mean() < 0.4
