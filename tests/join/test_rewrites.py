"""Files that are corrected in place, or move on. Most rows are on disk."""

import shutil

import pytest

from tests.support.command import Running, counts, r2stream
from tests.support.oracle import assert_r2, exact_r2
from tests.support.shop import PREDICTED, RIGHT, WRONG, without


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_predictions_whose_every_value_is_new_replace_the_old(shop, caplog, suffix):
    (shop.folder / "p/all.csv").unlink()
    shop.write("l/all.csv", RIGHT)
    for step, gone in enumerate(([], [], [70, 199]), 1):
        shop.write(
            f"p/all.{suffix}", new := {order: RIGHT[order] + step / 4 for order in without(RIGHT, gone)}
        )
        shop.run()
        shop.check(RIGHT, new)
    assert "old predictions are taken back, with 2 that" in caplog.text
    assert "differ" not in caplog.text


@pytest.mark.parametrize("orders", [range(24, 224), range(24, 200)])
def test_a_forecast_that_moves_on_keeps_the_earlier_one(shop, caplog, orders):
    shop.write("l/all.csv", RIGHT)
    shop.run()
    shop.write("p/all.csv", newer := {order: order + 0.125 for order in orders})
    shop.run()
    assert counts(shop.state)["predictions.paired"] == 200 + 176
    assert "forget --replaced" in caplog.text
    r2stream("forget", shop.state, shop.folder / "p/all.csv", "--replaced")
    shop.check(RIGHT, newer)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("is_timed", [False, True])
def test_a_file_that_is_corrected_in_place_replaces_its_old_version(shop, suffix, is_timed, caplog):
    shop.settings |= {"label_time": "ts"} if is_timed else {}
    shop.write("l/earlier.csv", earlier := {7: RIGHT[7]})
    first = RIGHT | WRONG
    shorter = [without(RIGHT, range(20, 35)), without(RIGHT, [7, 190, 191])]
    for version in (first, RIGHT, *shorter, dict(reversed(RIGHT.items())), first):
        shop.write(f"l/labels.{suffix}", version)
        shop.run()
        shop.check(earlier | version)
    assert "differ" not in caplog.text


def test_a_row_that_was_not_edited_overrules_no_later_file(shop, caplog):
    shop.write("l/monday.csv", RIGHT | {5: 500.0, 50: 5000.0})
    shop.write("l/tuesday.csv", {5: RIGHT[5]})
    shop.run()
    shop.write("l/monday.csv", RIGHT | {5: 500.0})
    shop.run()
    shop.check(RIGHT)
    shop.forget("l/tuesday.csv")
    shop.check(RIGHT | {5: 500.0})


@pytest.mark.parametrize(
    "arrange", [reversed, lambda orders: sorted(orders, key=lambda order: order * 37 % 101)]
)
def test_an_export_in_any_order_may_move_on_with_few_new_labels(shop, arrange):
    for orders in (range(150), range(20, 152), range(40, 152)):
        shop.write("l/last_week.csv", {order: RIGHT[order] for order in arrange(orders)})
        shop.run()
    shop.check(without(RIGHT, range(152, 200)))


def test_an_export_that_moves_on_loses_no_label(shop, caplog):
    for first in range(0, 101, 25):
        shop.write("l/last_week.csv", {order: RIGHT[order] for order in range(first, first + 100)})
        shop.run()
    shop.check(RIGHT)
    assert "may only have moved on" in caplog.text
    assert "--every-version" in shop.forget("l/last_week.csv", versions=slice(1, 2))[0]
    shop.check(without(RIGHT, range(75, 100)))
    shop.write("l/other.csv", other := {1: 1.0, 2: 3.0})
    shop.run()
    r2stream("forget", shop.state, shop.folder / "l/last_week.csv", "--every-version")
    shop.check(other)


def test_an_export_that_is_written_often_loses_none_of_the_few_that_leave_it(shop):
    """It has the labels that came last, which are not quite those of the last orders."""
    arrived = sorted(RIGHT, key=lambda order: order + order * 37 % 23)
    for first, stop in ((0, 100), *((first, 100 + first) for first in range(1, 12)), (14, 111)):
        shop.write("l/recent.csv", {order: RIGHT[order] for order in sorted(arrived[first:stop], key=str)})
        shop.run()
    shop.check({order: RIGHT[order] for order in arrived[:111]})


@pytest.mark.parametrize("names", [("monday", "tuesday"), ("tuesday", "monday")])
def test_a_label_that_two_cumulative_files_share_goes_with_the_second_correction(shop, names):
    files = {"monday": without(RIGHT, range(100, 200)), "tuesday": RIGHT}
    for name, values in files.items():
        shop.write(f"l/{name}.csv", values)
        shop.run()
    for name, expected in zip(names, (RIGHT, without(RIGHT, [50])), strict=True):
        shop.write(f"l/{name}.csv", without(files[name], [50]))
        shop.run()
        shop.check(expected)


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_file_is_still_itself_when_it_moves_with_the_state(shop, tmp_path_factory, move):
    shop.write("l/labels.csv", RIGHT | WRONG)
    shop.run()
    move(shop.folder, there := tmp_path_factory.mktemp("elsewhere") / "shop")
    shop.folder, shop.state = there, there / "shop.db"
    shop.write("l/labels.csv", right := without(RIGHT, [50]))
    shop.run()
    shop.check(right)
    shop.forget("l/labels.csv")
    assert counts(shop.state)["predictions.paired"] == 0


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_file_that_is_emptied_says_that_its_labels_stay(shop, caplog, suffix):
    shop.write(name := f"l/labels.{suffix}", RIGHT)
    shop.run()
    shop.write(name, {})
    shop.run()
    assert "has no rows now" in caplog.text
    shop.check(RIGHT)
    assert "200 labels taken back" in shop.forget(name)[0]


@pytest.mark.parametrize("name", ["p/all.csv", "p/all.parquet", "l/all.csv", "l/all.parquet"])
@pytest.mark.parametrize("forgets", [False, True])
@pytest.mark.slow
def test_an_earlier_version_may_be_put_back(shop, name, forgets):
    is_label = name[0] == "l"
    first = without(RIGHT, [50, 199]) if is_label else PREDICTED
    second = {order: value + 0.3 for order, value in without(RIGHT, [60] * is_label).items()}
    if not is_label:
        (shop.folder / "p/all.csv").unlink()
        shop.write("l/all.csv", RIGHT)
    for version in (first, second):
        shop.write(name, version)
        shop.run()
    if forgets:
        shop.forget(name, versions=slice(0, None))
    for version in (first, second, first):
        shop.write(name, version)
        shop.run()
        shop.check(*((version,) if is_label else (RIGHT, version)))


def test_an_export_loses_no_label_when_it_first_moves(shop):
    for gone in ([150], [60]):
        shop.write("l/recent.csv", without(RIGHT, gone))
        shop.run()
    shop.check(RIGHT)


def test_an_export_loses_no_label_in_a_quiet_spell(shop):
    for first in range(5):
        shop.write("l/recent.csv", without(RIGHT, range(first)))
        shop.run()
    shop.check(RIGHT)


def test_a_correction_is_followed_live(shop):
    shop.write("l/labels.csv", RIGHT | WRONG)
    flags = ["--id", "id", "--time", "ts", "--window", "3650d", "--max-delay", "30d", "--follow"]
    with Running("run", shop.folder / "p", "--labels", shop.folder / "l", *flags) as run:
        run.until(lambda: run.results and run.results[-1]["n"] == len(RIGHT))
        shop.write("saving.csv", right := without(RIGHT, [60])).rename(shop.folder / "l/labels.csv")
        run.until(lambda: run.results[-1]["n"] == len(right))
        run.terminate()
    assert_r2(run.results[-1]["r2"], exact_r2([(y, PREDICTED[order]) for order, y in right.items()]))


@pytest.mark.parametrize("is_timed", [False, True])
def test_an_export_whose_first_move_passed_for_a_correction_gets_its_labels_back(shop, caplog, is_timed):
    """It has the labels that came last, in no order, and restates one."""
    shop.settings |= {"label_time": "ts"} if is_timed else {}
    first = without(RIGHT, [100, 101, 102]) | {5: 500.0}
    versions = [first, without(RIGHT, [101, 102, 150]), without(RIGHT, [102, 150, 160])]
    for version, gone in zip(versions, (None, [101, 102, 150], [102]), strict=True):
        shop.write("l/recent.csv", version)
        shop.run()
        shop.check(without(RIGHT, gone) if gone else first)
    assert "count again" in caplog.text
    shop.write("l/recent.csv", without(RIGHT, [150, 160, 170]))
    shop.run()
    shop.check(RIGHT)
    shop.forget("l/recent.csv", versions=slice(0, None))
    assert counts(shop.state)["predictions.paired"] == 0


def test_predictions_that_are_scored_again_with_new_times_are_reported(shop, caplog):
    shop.write("l/all.csv", RIGHT)
    shop.run()
    shop.write("p/all.csv", better := {order: value + 0.5 for order, value in RIGHT.items()}, late_s=60)
    shop.run()
    shop.run()
    assert caplog.text.count("same ids at other times") == 1
    shop.forget("p/all.csv", versions=slice(1, 2))
    shop.check(RIGHT, better)


def test_a_file_that_grows_every_night_may_lose_a_few_cancelled_rows(shop):
    gone = []
    for stop in range(80, 201, 30):
        gone += [stop - 45, stop - 62] * (stop > 80)
        shop.write("l/all.csv", labels := without(RIGHT, [*gone, *range(stop, 200)]))
        shop.run()
        shop.check(labels)


def test_an_export_that_first_moves_on_quiet_nights_gets_its_labels_back(shop):
    for gone in ([198, 199], [100, 198, 199], [100, 150, 198, 199], [100, 150, 160, 161]):
        shop.write("l/recent.csv", without(RIGHT, gone))
        shop.run()
    shop.check(RIGHT)


def test_recent_rows_that_leave_an_established_export_are_reported(shop, caplog):
    for first in range(0, 101, 20):
        caplog.clear()
        orders = [order for order in range(first, first + 100) if (first, order) != (100, 170)]
        shop.write("l/last_week.csv", {order: RIGHT[order] for order in orders})
        shop.run()
        assert ("still count" in caplog.text) == (first in (20, 40, 100))


@pytest.mark.parametrize(("told", "gone"), [("replace", range(50)), ("replace", range(160)), ("add", [150])])
def test_users_may_say_which_kind_their_files_are(shop, told, gone):
    shop.settings |= {"label_rewrites": told}
    for labels in (without(RIGHT, range(160, 200) if told == "replace" else []), without(RIGHT, gone)):
        shop.write("l/labels.csv", labels)
        shop.run()
    shop.check(labels if told == "replace" else RIGHT)
