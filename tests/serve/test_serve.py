"""The JSON API, its guards, and `explain`."""

import json
from datetime import datetime

import numpy as np
import pytest
from sklearn.metrics import r2_score

from r2stream import InputError, Monitor
from r2stream.serve.monitors import Served
from r2stream.serve.server import Server
from tests.support.command import r2stream
from tests.support.served import HOSTILE, fill, recent_rows, served

ROWS = recent_rows()
LISBON = json.dumps({"city": "Lisbon"})


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return fill(tmp_path_factory.mktemp("served") / "state.db", ROWS)


@pytest.fixture(scope="module")
def client(stored):
    with served(stored) as running:
        yield running


def view(client, name, **parameters):
    response = client.get(f"/api/{name}", params=parameters)
    assert response.status_code == 200, response.text
    return response.json()


def rows_before(end, seconds, city=None):
    end_s = datetime.fromisoformat(end).timestamp()
    keep = (ROWS["ts"] >= end_s - seconds) & (ROWS["ts"] < end_s) & (city is None or ROWS["city"] == city)
    return ROWS["y_true"][keep], ROWS["y_pred"][keep]


@pytest.mark.parametrize(("window", "seconds"), [("1m", 60), ("5m", 300), ("1h", 3600)])
def test_every_point_of_a_series_matches_scikit_learn(client, window, seconds):
    found = view(client, "series", window=window, last="30m", select=["{}", LISBON])
    assert len(found["window_end"]) == 30
    for line, city in zip(found["lines"], (None, "Lisbon"), strict=True):
        assert line["r2"] == pytest.approx(
            [r2_score(*rows_before(end, seconds, city)) for end in found["window_end"]]
        )


def test_segments_come_worst_first_with_their_share_of_the_error(client):
    found = view(client, "segments")
    assert found["segments"][0]["select"] == {"city": "Lisbon"}
    whole, own = (
        np.sum(np.subtract(*rows_before(found["end"], 300, city)) ** 2) for city in (None, "Lisbon")
    )
    assert found["segments"][0]["error_share"] == pytest.approx(own / whole)
    assert view(client, "segments", select=json.dumps({"city": HOSTILE}))["count"] == 1


def test_the_explanation_names_the_segment_and_adds_up(client, stored):
    for found in (view(client, "explain"), r2stream("explain", stored).results[0]):
        assert (found["cause"], found["segment"]) == ("bias", {"city": "Lisbon"})
        assert "too high" in found["sentence"]
        now, before = found["period"], found["reference"]
        assert found["error_growth"] + found["target_narrowing"] == pytest.approx(
            np.log((1 - now["r2"]) / (1 - before["r2"]))
        )
        assert sum(found["mse_change"].values()) == pytest.approx(now["rmse"] ** 2 - before["rmse"] ** 2)
        y, p = rows_before(now["end"], 300)
        assert found["worst_rows"][0]["y_true"] == y[np.abs(y - p).argmax()]
    assert r2stream("explain", stored, "--where", "city=Berlin").results[0]["cause"] is None


def test_a_change_of_mix_is_told_apart(state):
    rng, easy = np.random.default_rng(0), np.arange(12_000) % 10 < np.repeat([9, 9, 9, 2], 3000)
    y = rng.normal(0, 10, len(easy))
    rows = {"ts": np.arange(len(y)) // 10, "city": np.where(easy, "easy", "hard"), "y_true": y}
    fill(state, rows | {"y_pred": y + rng.normal(0, np.where(easy, 1, 4))})
    assert r2stream("explain", state).results[0]["cause"] == "mix"


def test_undefined_windows_give_their_reason(state):
    fill(
        state, {"ts": [0, 600, 601, 1500], "city": ["a"] * 4, "y_true": [1, 2, 2, 3], "y_pred": [1, 2, 3, 4]}
    )
    with served(state) as client:
        (line,) = view(client, "series", last="all")["lines"]
    assert set(line["r2"]) == {None}
    assert [line["status"][minute] for minute in (0, 7, 10)] == ["too_few_rows", "no_rows", "constant_target"]


def test_an_absurd_range_is_coarsened(state):
    fill(state, {"ts": [-9e9, 0, 1, 9e9], "city": ["a"] * 4, "y_true": [1, 2, 3, 4], "y_pred": [1, 2, 3, 4]})
    with served(state) as client:
        span = {"since": "1680-01-01", "until": "2260-01-01"}
        found = view(client, "series", **span)
        assert found["coarsened"]
        assert len(found["window_end"]) <= 722
        assert sum(found["lines"][0]["n"]) == 4
        assert view(client, "segments", **span)["count"] == 1
        assert view(client, "view", **span)["over_time"]["coarsened"]
        assert view(client, "explain", reference="36000d", **span)["cause"] is None


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("series?window=90s", "not a multiple"),
        ("series?window=30000d", "more than 100,000 steps"),
        ("series?since=never", "not a time"),
        ("series?last=7", "unit"),
        ("series?select=[", "JSON object"),
        ('series?select={"x":"1"}', 'no segment field "x"'),
        ("series?" + "select={}&" * 9, "at most 8"),
        ("segments?limit=1e9", "limit is from"),
        ("view?figure=skill", "needs --baseline"),
        ("view?figure=x", "figure is one of"),
        ("view?sort=x", "sort is one of"),
        ("view?zone=Mars", "unknown time zone"),
        ("view?offset=-1", "offset is from"),
        ("explain?reference=yesterday", "not a length"),
    ],
)
def test_bad_questions_get_the_cause(client, path, message):
    response = client.get(f"/api/{path}")
    assert response.status_code == 400
    assert message in response.json()["error"]


@pytest.mark.parametrize("settings", [{}, {"window": 100}, {"window": 100, "by": "city"}])
def test_every_kind_of_state_is_served(state, settings):
    with Monitor(state=state, **settings) as monitor:
        monitor.query()
        with served(state) as client:
            assert not view(client, "about")["has_rows"]
            assert view(client, "view")["standing"]["state"] == "waiting"
            assert client.get("/metrics").status_code == 200
            monitor.update(ROWS)
            assert view(client, "about")["has_rows"]
            assert view(client, "segments")["count"] == (3 if "by" in settings else 1)
            assert "r2stream_r2" in client.get("/metrics").text
            assert view(client, "explain")["period"]["n"]
            assert (
                view(client, "view")["score"]["lines"][0]["value"]
                == view(client, "monitors")["monitors"][0]["score"]
            )
            assert client.get("/api/series").status_code == (200 if settings else 400)


def test_loopback_checks_the_host_header(client):
    assert client.base_url.host == "127.0.0.1"
    hosts = {"localhost:1": 200, "[::1]:80": 200, "rebound.invalid": 400, "127.0.0.1.invalid": 400, "[": 400}
    assert {host: client.get("/api/about", headers={"Host": host}).status_code for host in hosts} == hosts


def test_another_address_needs_a_token(stored):
    with pytest.raises(InputError, match="R2STREAM_TOKEN"):
        Server([Served(stored)], "0.0.0.0:0", None, no_token=False)
    with served(stored, token="open-sesame") as client:
        for path in ("/api/about", "/api/health", "/metrics"):
            tokens = ("", "Bearer open-sesam", "Bearer open-sesame")
            assert [client.get(path, headers={"Authorization": each}).status_code for each in tokens] == [
                401,
                401,
                200,
            ]
        assert client.get("/healthz").text == "ok\n"
        assert client.get("/static/%2e%2e/app.py").status_code == 404
