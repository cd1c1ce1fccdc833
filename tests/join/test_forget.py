"""`r2stream forget`. Most rows are on disk."""

import shutil

import pytest
from prometheus_client.parser import text_string_to_metric_families

from r2stream import InputError, Monitor, StateError
from r2stream.run.forget import forget_files
from tests.support.command import Running, counts, r2stream, write_lines
from tests.support.oracle import START_S
from tests.support.released_states import unpack
from tests.support.served import served
from tests.support.shop import PREDICTED, RIGHT, WRONG, without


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


def test_forgetting_a_night_of_an_export_that_outlasts_the_delay(shop):
    shop.settings |= {"max_delay": "3d", "label_time": "ts"}
    for stop in (128, 152, 176, 200):
        wrong = dict.fromkeys(range(176, stop), -1.0)
        shop.write("l/recent.csv", {order: RIGHT[order] for order in range(stop - 128, stop)} | wrong)
        shop.run()
    assert "24 labels" in shop.forget("l/recent.csv", partly=True)[0]
    shop.check(without(RIGHT, range(176, 200)))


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
