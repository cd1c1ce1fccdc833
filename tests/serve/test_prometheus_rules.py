"""docker/rules.yml, run by promtool over what real monitors export."""

import json
import shutil
import subprocess
import time

import numpy as np
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from r2stream import Monitor
from tests.support.command import ROOT
from tests.support.needs import need
from tests.support.served import served

RULES = ROOT / "docker/rules.yml"
HOUR_S = 3600


def series_of(state):
    with served(state) as client:
        families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [each for family in families for each in family.samples]
    return [(each.name, each.labels, each.value) for each in samples if each.value == each.value]


def check_firing(tmp_path, series, expected):
    """Once the series have stood for two minutes, just these alerts fire, by name and city."""

    def named(name, labels):
        pairs = (f"{key}={json.dumps(value)}" for key, value in labels.items())
        return f"{name}{{{','.join(pairs)}}}"

    test = {
        "interval": "1m",
        "input_series": [
            {"series": named(name, {"job": "r2stream", "instance": "a"} | labels), "values": f"{value:f}+0x3"}
            for name, labels, value in series
        ],
        "promql_expr_test": [
            {
                "expr": 'count by (alertname, city) (ALERTS{alertstate="firing"})',
                "eval_time": "2m",
                "exp_samples": [
                    {"labels": named("", {"alertname": name} | ({"city": city} if city else {})), "value": 1}
                    for name, city in expected
                ],
            }
        ],
    }
    (path := tmp_path / "test.yml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": [test]}))
    command = [need(shutil.which("promtool"), "promtool"), "test", "rules", path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def rows_until(end_s):
    """Twelve hours, in which Lisbon's predictions are all too high."""
    rng, count = np.random.default_rng(0), 12 * 1200
    city, y = rng.choice(["Berlin", "Lisbon"], count), rng.normal(30, 6, count)
    guess = y + rng.normal(0, 1, count) + 6 * (city == "Lisbon")
    times = np.linspace(end_s - 12 * HOUR_S, end_s, count)
    return {"id": np.arange(count), "ts": times, "city": city, "y_true": y, "y_pred": guess}


STALE = [("R2Stale", "Berlin"), ("R2Stale", "Lisbon")]
LOW = [("R2Low", "Lisbon")]


@pytest.mark.parametrize(
    ("delay_s", "silent_s", "expected"),
    [(5, 0, LOW), (2 * HOUR_S, 0, LOW), (5, HOUR_S, STALE), (2 * HOUR_S, 3 * HOUR_S, STALE)],
)
def test_slow_labels_are_not_stale_and_stopped_ones_are(tmp_path, state, delay_s, silent_s, expected):
    rows = rows_until(now_s := time.time())
    has_come = rows["ts"] + delay_s <= now_s - silent_s
    labels = {"id": rows["id"], "ts": rows["ts"] + delay_s, "y_true": rows.pop("y_true")}
    with Monitor("ts", "10m", "1m", "city", state, id="id", label_time="ts", max_delay="4h") as monitor:
        monitor.add_predictions(rows)
        monitor.add_labels({name: column[has_come] for name, column in labels.items()})
    check_firing(tmp_path, series_of(state), expected)


@pytest.mark.parametrize(("window", "silent_s"), [(500, 0), ("6h", 2 * HOUR_S)])
def test_windows_of_rows_and_long_windows_are_judged(tmp_path, state, window, silent_s):
    with Monitor("ts", window, 100 if window == 500 else "10m", "city", state) as monitor:
        monitor.update(rows_until(time.time() - silent_s))
    check_firing(tmp_path, series_of(state), LOW)


@pytest.mark.parametrize(
    ("count", "expected"), [(0, []), (1, [("R2NotJudging", None), ("R2NotDelivering", None)])]
)
def test_a_monitor_that_cannot_judge_or_deliver_pages(tmp_path, count, expected):
    series = [
        ("r2stream_alerts_firing", {"rule": "not_judging"}, count),
        ("r2stream_failing_couriers", {}, count),
    ]
    check_firing(tmp_path, [*series, ("r2stream_alerts_firing", {"rule": "drift"}, 1)], expected)
