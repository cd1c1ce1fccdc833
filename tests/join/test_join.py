"""The label join, against DuckDB and the exact oracle."""

import numpy as np
import pytest

from r2stream import InputError, Monitor, StateError
from r2stream.join import kept
from tests.support.command import Running, counts, r2stream, write_lines
from tests.support.joins import DELAY_S, FLAGS, JOIN, check, traffic
from tests.support.oracle import START_S, assert_r2, by_window, exact_r2


@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 25))]
)
def test_any_interleaving_batching_and_restarts(seed, state, spill_at):
    spill_at([kept.SPILL_ROWS, 16, 64][seed % 3])
    rng, (predictions, labels) = np.random.default_rng(seed), traffic(seed)
    queues = [
        sorted(rows, key=lambda row, name=name: row[name] + rng.uniform(0, DELAY_S / 10))
        for rows, name in ((predictions, "ts"), (labels, "at"))
    ]
    lean, results = rng.choice([0.02, 0.5, 0.5, 0.98]), []
    while any(queues):
        with Monitor(state=state, **JOIN) as monitor:
            for _ in range(rng.integers(1, 15)):
                side, size = int(rng.random() < lean), rng.choice([1, 10, 80])
                side = side if queues[side] else 1 - side
                batch, queues[side] = queues[side][:size], queues[side][size:]
                results += (monitor.add_predictions, monitor.add_labels)[side](batch).to_pylist()
            stored = monitor.query("5m").to_pylist(), monitor.query(by=[]).to_pylist()
    check(results, counts(state), predictions, labels)
    assert counts(state)["predictions.expired"] > 0 < counts(state)["labels.orphans"]
    assert stored[1][0]["n"] == counts(state)["predictions.paired"]
    with Monitor(**JOIN) as at_once:
        at_once.add_predictions(predictions)
        at_once.add_labels(labels)
        lows = [[row["r2_low"] for row in rows] for rows in (stored[0], at_once.query("5m").to_pylist())]
    np.testing.assert_allclose(*lows, rtol=1e-8)


def test_files_to_files_need_no_delay_and_no_order(tmp_path, state):
    predictions, labels = traffic(0)
    sources = [
        write_lines(tmp_path / "p.jsonl", predictions[::-1]),
        "--labels",
        write_lines(tmp_path / "l.jsonl", labels[::-1]),
    ]
    for more in (["--state", state], []):
        results = r2stream("run", *sources, *FLAGS, *more).results
        check(results, counts(state), predictions, labels, 10**9)
        assert not any(result["provisional"] for result in results)


def quotes(ids, ts=START_S, y_pred=1.0, model="a"):
    return [{"id": each, "ts": ts, "model": model, "y_pred": y_pred} for each in ids]


def answers(ids, at=START_S, y_true=None):
    return [
        {"id": each, "at": at, "y_true": float(number) if y_true is None else y_true}
        for number, each in enumerate(ids)
    ]


def test_ids_match_across_types_and_may_be_several_fields():
    with Monitor(**JOIN) as monitor:
        (unlabelled,) = monitor.add_predictions(quotes([7, 8, 10**12])).to_pylist()
        assert (unlabelled["predictions"], unlabelled["coverage"], unlabelled["status"]) == (
            3,
            0,
            "too_few_rows",
        )
        assert monitor.add_labels(answers(["7", "008"]))["n"].to_pylist() == [1]
        assert monitor.add_labels(answers([1e12, None]))["coverage"].to_pylist() == [2 / 3]
        assert monitor.counts["labels.rejected.no_id"] == 1
        with pytest.raises(InputError, match="add_predictions"):
            monitor.update([])
    with Monitor(id=["a", "b"], label_id=["x", "y"]) as monitor:
        monitor.add_predictions({"a": ["ab", "a"], "b": ["c", "bc"], "y_pred": [1, 2]})
        assert monitor.add_labels({"x": ["a"], "y": ["bc"], "y_true": [5]})["bias"].to_pylist() == [-3]


def test_a_corrected_outlier_leaves_no_trace(state):
    with Monitor(state=state, **JOIN | {"label_time": None}) as monitor:
        monitor.add_predictions(
            {"id": range(4), "ts": [START_S] * 4, "model": ["a"] * 4, "y_pred": [1.5, 2.5, 3, 7.5]}
        )
        monitor.add_labels({"id": range(4), "y_true": [1, 2, 4, 1e30]})
    with Monitor(state=state, **JOIN | {"label_time": None}) as monitor:
        assert_r2(monitor.add_labels({"id": [2, 3], "y_true": [4, 7]})["r2"][0].as_py(), 11 / 12)
        assert_r2(monitor.query(since=0, until=2 * START_S)["r2"][0].as_py(), 11 / 12)
        assert (monitor.counts["labels.corrections"], monitor.counts["labels.duplicates"]) == (1, 1)


def test_only_both_sides_moving_on_expires_rows():
    later = START_S + 10 * DELAY_S
    with Monitor(**JOIN) as monitor:
        monitor.add_predictions(quotes(range(10)))
        monitor.add_predictions(quotes(range(10, 20), later))
        monitor.add_labels(answers([90], later) + answers([91], 4_070_908_800) + answers(range(5)))
        assert monitor.counts.get("predictions.expired", 0) == 0
        monitor.add_labels(answers(range(10, 20), later))
        assert (monitor.counts["predictions.expired"], monitor.counts["predictions.paired"]) == (5, 15)
        assert len(monitor.add_predictions(quotes([0]))) == 0
        assert monitor.counts["predictions.rejected.too_old"] == 1


def test_max_delay_may_rise_but_not_fall(state):
    predictions, labels = traffic(1, seconds=100)
    with Monitor(state=state, **JOIN) as monitor:
        monitor.add_predictions(predictions)
        monitor.add_labels(labels)
    with pytest.raises(StateError, match="may only rise"):
        Monitor(state=state, **JOIN | {"max_delay": "1m"})
    with Monitor(state=state, **JOIN | {"max_delay": "1h"}) as monitor:
        check(monitor.query("5m").to_pylist(), monitor.counts, predictions, labels, 3600)


@pytest.mark.parametrize(
    ("labelled", "mature_after", "wait_s"), [(1, None, 100), (0.6, None, 100), (1, "400s", 400)]
)
def test_windows_are_provisional_until_their_labels_are_due(labelled, mature_after, wait_s):
    rng, results = np.random.default_rng(0), []
    labels = [
        answers([n], START_S + n + int(rng.integers(101)))[0] for n in range(2000) if rng.random() < labelled
    ]
    with Monitor(**JOIN | {"window": "20s", "mature_after": mature_after}) as monitor:
        for start in range(0, 2000, 100):
            results += monitor.add_predictions(
                [quotes([n], START_S + n)[0] for n in range(start, start + 100)]
            ).to_pylist()
            results += monitor.add_labels(
                [row for row in labels if 0 <= row["at"] - START_S - start < 100]
            ).to_pylist()
    last = {end - START_S: result for (_, end), result in by_window(results).items()}
    due = [result for end, result in last.items() if end > 2000 - wait_s]
    assert all(
        each["provisional"] or (each["coverage"] >= 0.95 * labelled and not mature_after) for each in due
    )
    assert not any(result["provisional"] for end, result in last.items() if end < 2000 - wait_s - 20)


def test_the_interval_counts_distinct_labels():
    rng = np.random.default_rng(0)
    y = rng.normal(size=200)
    rows = [{"id": n, "y_pred": y[n] + rng.normal(0, 0.3)} for n in range(200)]
    widths = []
    for copies, models in ((1, "a"), (5, "a"), (1, "abcde")):
        with Monitor(**JOIN) as monitor:
            monitor.add_labels([{"id": n, "at": START_S, "y_true": y[n]} for n in range(200)])
            monitor.add_predictions(
                [
                    row | {"ts": START_S + 9 - n, "model": model}
                    for row in rows
                    for n in range(copies)
                    for model in models
                ]
            )
            (result,) = monitor.query(by=[]).to_pylist()
            widths.append(result["r2_high"] - result["r2_low"])
    assert widths == pytest.approx([widths[0]] * 3)


@pytest.mark.parametrize("seed", range(4))
def test_predictions_that_differ_all_count_but_their_label_counts_once(seed):
    rng = np.random.default_rng(seed)
    y = rng.normal(size=50)
    # Errors of one size, so that three predictions for a label show what one does.
    rows = [quotes([n], y_pred=y[n] + n % 5 / 9)[0] for n in range(50)]
    mirrored = [row | {"y_pred": 2 * y[row["id"]] - row["y_pred"]} for row in rows]
    invalid = quotes(range(50), y_pred=np.nan) + quotes(range(50), START_S - 1, np.nan)
    labels = [{"id": n, "at": START_S + 1, "y_true": y[n]} for n in range(50)]
    with Monitor(**JOIN) as monitor:
        monitor.add_predictions(rows)
        (alone,) = monitor.add_labels(labels).to_pylist()
    settings = JOIN | {"window": "7m"}
    with Monitor(**settings) as monitor:
        wrong = [label | {"at": START_S, "y_true": 99.0} for label in labels[::2]]
        arrivals = rng.permutation((rows + mirrored + invalid) * 2 + labels + wrong)
        for batch in np.array_split(arrivals, 6):
            monitor.add_predictions([row for row in batch if "y_pred" in row])
            monitor.add_labels([row for row in batch if "y_true" in row])
        (result,) = monitor.query().to_pylist()
        assert (result["n"], result["skipped"], monitor.counts["predictions.duplicates"]) == (90, 100, 210)
    with Monitor(**settings) as monitor:
        monitor.add_labels(labels)
        monitor.add_predictions(rows + mirrored)
        (in_order,) = monitor.query().to_pylist()
    assert_r2(result["r2"], exact_r2({(y[row["id"]], row["y_pred"]) for row in rows + mirrored}))
    assert result["r2_low"] == pytest.approx(in_order["r2_low"])
    widths = [(each["r2_high"] - each["r2_low"]) / (1 - each["r2"]) for each in (result, alone)]
    assert widths[0] == pytest.approx(widths[1], rel=0.15)


def test_a_prediction_with_another_weight_is_no_repeat():
    with Monitor(id="id", weight="w") as monitor:
        monitor.add_predictions({"id": [1] * 5, "y_pred": [2.0] * 5, "w": [1, 3, 1, None, None]})
        assert monitor.counts["predictions.duplicates"] == 2


def test_an_id_past_its_limit_is_rejected():
    with Monitor(**JOIN) as monitor:
        monitor.add_predictions(
            {
                "id": ["unknown"] * 30_000,
                "ts": START_S + np.arange(30_000) / 1e3,
                "model": ["a"] * 30_000,
                "y_pred": np.ones(30_000),
            }
        )
        assert monitor.counts["predictions.rejected.crowded_id"] == 20_000


def test_nothing_joining_is_explained(tmp_path):
    sources = [
        write_lines(tmp_path / "p.jsonl", quotes(["007", "008"])),
        "--labels",
        write_lines(tmp_path / "l.jsonl", answers([7, 8])),
    ]
    assert (
        'Prediction ids: "007", "008". Label ids: "7", "8"'
        in r2stream("run", *sources, *FLAGS, status=2).stderr
    )
    assert "needs --max-delay" in r2stream("run", *sources, *FLAGS, "--follow", status=2).stderr


def test_a_topic_with_a_watched_folder_of_labels(topics, tmp_path, state):
    predictions = [quotes([n], START_S + 100 * n, n)[0] for n in range(50)]
    (folder := tmp_path / "labels").mkdir()
    command = [
        "run",
        topics.url(topics.filled(predictions, 2)),
        "--labels",
        folder,
        *FLAGS[:-2],
        "--max-delay",
        "10m",
    ]
    with Running(*command, "--state", state) as run:
        run.until(lambda: "the labels are silent" in run.stderr)
        (folder / "night.csv").write_text("id,y_true\n" + "".join(f"{n},{n}\n" for n in range(50)))
        run.until(lambda: sum(result["n"] for result in by_window(run.results).values()) == 50)
        run.terminate()


def test_a_replay_with_lopsided_partitions_loses_no_pair(topics, state):
    predictions, labels = traffic(2, 3000, 60_000)
    source, outcomes = topics.create(3), topics.create(2)
    topics.send(source, predictions[::10], partition=0, batch_num_messages=20)
    topics.send(
        source,
        [row for number, row in enumerate(predictions) if number % 10],
        partition=1,
        batch_num_messages=20,
    )
    topics.send(
        outcomes,
        labels,
        partition=1,
        each=lambda label: {"timestamp": label["at"] * 1000},
        batch_num_messages=20,
    )
    flags = [
        *FLAGS[:-2],
        "--max-delay",
        f"{DELAY_S}s",
        "--state",
        state,
        "--kafka",
        "max_partition_fetch_bytes=4000",
        "--drain",
    ]
    results = r2stream("run", topics.url(source), "--labels", topics.url(outcomes), *flags).results
    check(results, counts(state), predictions, labels)
    assert counts(state)["predictions.expired"] > counts(state)["predictions.waiting"]
