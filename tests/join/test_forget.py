"""`r2stream forget`, and label files that are corrected in place. Most rows are on disk."""

import os
import shutil
from itertools import count

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from prometheus_client.parser import text_string_to_metric_families

from r2stream import InputError, Monitor, StateError
from r2stream.run.forget import forget_files
from tests.support.command import Running, counts, r2stream, write_lines
from tests.support.oracle import START_S, assert_r2, exact_r2
from tests.support.released_states import unpack
from tests.support.served import served

PREDICTED = {order: order % 89 + order % 5 / 2 for order in range(200)}
RIGHT = {order: float(order % 89) for order in PREDICTED}
WRONG = {order: 100 * RIGHT[order] + 1 for order in range(50, 120)}


class Shop:
    """An order an hour, and folders of its predictions and labels."""

    def __init__(self, folder):
        self.folder, self.state, self._clock = folder, folder / "shop.db", count(START_S)
        self.settings = {"time": "ts", "window": "1d", "id": "id", "max_delay": "30d"}
        for side in "pl":
            (folder / side).mkdir()

    def write(self, name, values):
        path, column = self.folder / name, "y_pred" if name[0] == "p" else "y_true"
        times = [START_S + 3600 * order for order in values]
        table = pa.table({"id": list(values), "ts": times, column: list(values.values())})
        (pq.write_table if name.endswith("parquet") else pyarrow.csv.write_csv)(table, path)
        os.utime(path, (next(self._clock),) * 2)
        return path

    def run(self):
        with Monitor(state=self.state, **self.settings) as monitor:
            return list(monitor.consume(str(self.folder / "p"), str(self.folder / "l")))

    def forget(self, *names, partly=False, versions=slice(0, 1)):
        return forget_files(self.state, [str(self.folder / name) for name in names], versions, partly=partly)

    def check(self, labels, predicted=PREDICTED):
        with Monitor(state=self.state, **self.settings) as monitor:
            (found,), tally = monitor.query().to_pylist(), monitor.counts
        pairs = [(labels[order], value) for order, value in predicted.items() if order in labels]
        assert (found["n"], found["predictions"]) == (len(pairs), len(predicted))
        assert_r2(found["r2"], exact_r2(pairs))
        for side in ("predictions", "labels"):
            own = [number for name, number in tally.items() if name.startswith(side)]
            assert sum(own) == 2 * tally[f"{side}.read"] and min(own) >= 0


@pytest.fixture
def shop(tmp_path, spill_at):
    spill_at(64)
    shop = Shop(tmp_path)
    shop.write("p/all.csv", PREDICTED)
    return shop


def without(values, orders):
    return {order: value for order, value in values.items() if order not in orders}


def test_earlier_labels_apply_again_and_the_file_may_stay(shop):
    earlier = without(RIGHT, range(100, 200))
    shop.write("l/right.csv", earlier)
    wrong = shop.write("l/wrong.csv", WRONG)
    shop.run()
    shop.check(earlier | WRONG)
    assert "70 labels taken back" in r2stream("forget", shop.state, wrong).stderr
    shop.check(earlier)
    assert "0 labels" in shop.forget("l/wrong.csv")[0]
    shop.run()
    shop.check(earlier)
    shop.write("l/wrong.csv", {150: 3.0})
    shop.run()
    shop.check(earlier | {150: 3.0})


def test_the_next_run_sends_the_windows_that_changed(shop):
    shop.write("l/right.csv", RIGHT)
    shop.write("l/wrong.csv", {60: 1e9})
    shop.run()
    shop.forget("l/wrong.csv")
    (window,) = [row for table in shop.run() for row in table.to_pylist()]
    assert window["window_start"].timestamp() <= START_S + 3600 * 60 < window["window_end"].timestamp()
    assert window["r2"] > 0.9


@pytest.mark.parametrize("side", "pl")
def test_what_another_file_only_repeated_stays(shop, side):
    values = PREDICTED if side == "p" else RIGHT
    shop.write("l/all.csv", RIGHT)
    shop.write(f"{side}/again.csv", repeated := without(values, range(150)))
    shop.run()
    shop.check(RIGHT)
    shop.forget(f"{side}/all.csv")
    shop.check(*((RIGHT, repeated) if side == "p" else (repeated,)))


def test_predictions_are_replaced_by_forgetting_their_file(shop):
    shop.write("l/all.csv", RIGHT)
    shop.run()
    shop.write("p/all.csv", better := PREDICTED | {order: RIGHT[order] for order in WRONG})
    with pytest.raises(InputError, match="forget"):
        shop.run()
    shop.forget("p/all.csv")
    assert counts(shop.state)["labels.waiting"] == len(RIGHT)
    shop.run()
    shop.check(RIGHT, better)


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


def test_a_blank_line_undoes_it(shop):
    path = shop.write("l/all.csv", RIGHT)
    shop.run()
    shop.forget("l/all.csv")
    path.write_text(path.read_text() + "\n")
    shop.run()
    shop.check(RIGHT)


@pytest.mark.parametrize("fate", ["deleted", "changed", "moved"])
def test_a_file_is_known_by_its_path_or_its_bytes(shop, fate):
    shop.write("l/right.csv", RIGHT)
    wrong = shop.write("l/wrong.csv", WRONG)
    shop.run()
    shutil.move(wrong, shop.folder / "moved.csv")
    if fate == "changed":
        shop.write("l/wrong.csv", {1: 1.0})
    shop.forget("moved.csv" if fate == "moved" else "l/wrong.csv")
    shop.check(RIGHT)


def test_one_file_that_cannot_be_forgotten_stops_them_all(shop):
    shutil.copy(shop.write("l/wrong.csv", WRONG), shop.folder / "l/wrong (1).csv")
    shop.run()
    shop.write("other.csv", RIGHT)
    for name, reason in (
        ("other.csv", "has not read"),
        ("l", "is a folder"),
        ("l/wrong (1).csv", "is a copy"),
    ):
        with pytest.raises(InputError, match=reason):
            shop.forget("p/all.csv", name)
    shop.check(WRONG)


def test_expired_rows_are_named_and_stay(shop):
    shop.settings |= {"max_delay": "4d", "label_time": "ts"}
    shop.write("l/right.csv", RIGHT)
    wrong = shop.write("l/wrong.csv", WRONG)
    shop.run()
    said = r2stream("forget", shop.state, wrong, status=2).stderr
    assert "from 2023-11-17" in said and "before 2023-11-18" in said and "--partly" in said
    shop.check(RIGHT | WRONG)
    shop.forget("l/wrong.csv", partly=True)
    midnight_s = 1_700_265_600
    shop.check(RIGHT | {order: WRONG[order] for order in WRONG if START_S + 3600 * order < midnight_s})


def test_a_state_that_cannot_forget_says_why(shop, state):
    with pytest.raises(StateError, match="keeps no rows"):
        forget_files(unpack("west", state), ["x.csv"], slice(0, 1), partly=False)
    shop.write("l/wrong.csv", WRONG)
    shop.run()
    with Monitor(state=shop.state, **shop.settings):
        assert "Stop it" in r2stream("forget", shop.state, shop.folder / "l/wrong.csv", status=1).stderr


def test_prometheus_counters_never_fall(shop):
    def counters():
        with served(shop.state) as client:
            families = text_string_to_metric_families(client.get("/metrics").text)
        samples = [sample for family in families if family.type == "counter" for sample in family.samples]
        return {(each.name, *sorted(each.labels.values())): each.value for each in samples}

    shop.write("l/wrong.csv", WRONG)
    shop.run()
    before = counters()
    shop.forget("l/wrong.csv")
    after = counters()
    assert all(after[name] >= value for name, value in before.items())
    assert after["r2stream_outcomes_total", "forgotten", "labels"] == len(WRONG)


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


@pytest.mark.parametrize("is_timed", [False, True])
def test_forgetting_one_night_of_an_export_brings_back_the_night_before(shop, is_timed):
    shop.settings |= {"label_time": "ts"} if is_timed else {}
    for first, changes in ((0, {}), (25, {}), (50, WRONG)):
        shop.write("l/last_week.csv", {order: RIGHT[order] for order in range(first, first + 100)} | changes)
        shop.run()
    shop.check(without(RIGHT, range(150, 200)) | WRONG)
    shop.forget("l/last_week.csv")
    shop.check(without(RIGHT, range(125, 200)))
    shop.write("l/last_week.csv", {order: RIGHT[order] for order in range(75, 175)})
    shop.run()
    shop.check(without(RIGHT, range(175, 200)))
    assert counts(shop.state)["labels.duplicates"] == 0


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


def test_forgetting_a_night_of_an_export_that_outlasts_the_delay(shop):
    shop.settings |= {"max_delay": "3d", "label_time": "ts"}
    for stop in (128, 152, 176, 200):
        wrong = dict.fromkeys(range(176, stop), -1.0)
        shop.write("l/recent.csv", {order: RIGHT[order] for order in range(stop - 128, stop)} | wrong)
        shop.run()
    assert "24 labels" in shop.forget("l/recent.csv", partly=True)[0]
    shop.check(without(RIGHT, range(176, 200)))


def test_a_correction_is_followed_live(shop):
    shop.write("l/labels.csv", RIGHT | WRONG)
    flags = ["--id", "id", "--time", "ts", "--window", "3650d", "--max-delay", "30d", "--follow"]
    with Running("run", shop.folder / "p", "--labels", shop.folder / "l", *flags) as run:
        run.until(lambda: run.results and run.results[-1]["n"] == len(RIGHT))
        shop.write("saving.csv", right := without(RIGHT, [60])).rename(shop.folder / "l/labels.csv")
        run.until(lambda: run.results[-1]["n"] == len(right))
        run.terminate()
    assert_r2(run.results[-1]["r2"], exact_r2([(y, PREDICTED[order]) for order, y in right.items()]))


@pytest.mark.slow
@pytest.mark.parametrize("follows", [False, True])
def test_alerts_follow_what_is_taken_back(shop, follows):
    command = ["run", shop.folder / "p", "--labels", shop.folder / "l", "--state", shop.state]
    command += ["--id", "id", "--time", "ts", "--window", "1d", "--max-delay", "30d", "--alert", "mae>50"]
    shop.write("l/right.csv", RIGHT)
    shop.write("l/bad_day.csv", {order: RIGHT[order] + 1000 for order in range(50, 74)})
    shop.write("l/mask.csv", {order: RIGHT[order] for order in range(50, 74)})
    assert "FIRING mae" not in r2stream(*command).stderr
    for name, expected in (("l/mask.csv", "FIRING mae"), ("l/bad_day.csv", "RESOLVED mae")):
        shop.forget(name)
        with Running(*command, *["--follow"] * follows) as monitor:
            monitor.until(
                lambda expected=expected: expected in monitor.stderr or monitor.process.poll() is not None
            )
            monitor.process.terminate()
            monitor.wait()
        assert expected in monitor.stderr


@pytest.mark.parametrize("rule", [["--alert", "r2<0.8"], ["--alert", "mae>50"]])
def test_an_alert_on_a_window_that_is_still_filling_ends_with_its_file(tmp_path, state, rule):
    orders = [{"id": n, "ts": START_S + n, "y_pred": n % 89 + n % 5} for n in range(600)]
    files = [write_lines(tmp_path / "p.jsonl", orders), "--labels", tmp_path / "l"]
    (tmp_path / "l").mkdir()
    for name, factor in (("a.jsonl", 1), ("cents.jsonl", 100)):
        write_lines(tmp_path / "l" / name, [{"id": n, "y_true": n % 89 * factor} for n in range(500)])
    command = ["run", *files, "--state", state, "--id", "id", "--time", "ts", "--window", "1d", *rule]
    assert "FIRING" in r2stream(*command).stderr
    r2stream("forget", state, tmp_path / "l/cents.jsonl")
    assert f"RESOLVED {rule[1]}" in r2stream(*command).stderr
