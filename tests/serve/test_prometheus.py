"""/metrics, and the files in docker/ as far as they can run without Docker."""

import json
import shlex
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from sklearn.metrics import r2_score

from r2stream import Monitor
from tests.support.broker import free_port
from tests.support.command import ROOT, Running, eventually, r2stream
from tests.support.needs import need
from tests.support.served import CITIES, fill, recent_rows, served

DOCKER = ROOT / "docker"


def tool(name, *arguments, **options):
    command = [need(shutil.which(name), name), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def samples(text, name):
    return [
        each
        for family in text_string_to_metric_families(text)
        for each in family.samples
        if each.name == name
    ]


def test_gauges_hold_the_current_window_whatever_the_future_holds(state):
    rows = recent_rows()
    fill(
        fill(state, rows),
        {"ts": ["2099-01-01"] * 2, "city": ["Berlin"] * 2, "y_true": [1, 2], "y_pred": [9, 9]},
    )
    with served(state) as client:
        text = client.get("/metrics").text
    current = {city: (rows["ts"] > rows["ts"].max() - 300) & (rows["city"] == city) for city in CITIES}
    assert {each.labels["city"]: each.value for each in samples(text, "r2stream_r2")} == pytest.approx(
        {city: r2_score(rows["y_true"][own], rows["y_pred"][own]) for city, own in current.items()}
    )
    assert all(0 <= each.value < 200 for each in samples(text, "r2stream_score_age_seconds"))
    tool("promtool", "check", "metrics", input=text)


def test_series_are_bounded_and_label_names_are_valid(state):
    rows = {
        "job": np.arange(3000) // 2,
        "9 odd.name": ["x"] * 3000,
        "y_true": np.arange(3000),
        "y_pred": np.zeros(3000),
    }
    with Monitor(by=["job", "9 odd.name"], state=state) as monitor:
        monitor.update(rows)
    with served(state) as client:
        text = client.get("/metrics").text
    assert len(samples(text, "r2stream_r2")) == 1000
    assert samples(text, "r2stream_segments_omitted")[0].value == 500
    tool("promtool", "check", "metrics", input=text)


def test_the_compose_file_and_the_rules_are_valid():
    tool("docker-compose", "-f", DOCKER / "compose.yaml", "config")
    tool("promtool", "check", "config", DOCKER / "prometheus.yml")


@pytest.mark.slow
def test_the_compose_commands_feed_every_grafana_panel_and_a_rule(broker, tmp_path, monkeypatch):
    services = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]
    monitor_address, address = (f"127.0.0.1:{free_port()}" for _ in range(2))
    producer_command, monitor_command = (
        shlex.split(
            services[name]["command"]
            .replace("kafka:9092", broker.address)
            .replace("0.0.0.0:8080", monitor_address)
        )
        for name in ("producer", "monitor")
    )
    monkeypatch.chdir(tmp_path)
    shutil.copy(DOCKER / "rules.yml", tmp_path)
    Path("prometheus.yml").write_text(
        (DOCKER / "prometheus.yml").read_text().replace("monitor:8080", monitor_address)
    )
    assert "kernels are ready" in r2stream("compile").stderr

    def answer(query):
        with suppress(httpx.HTTPError):
            response = httpx.get(f"http://{address}/api/v1/query", params={"query": query}, trust_env=False)
            return response.raise_for_status().json()["data"]["result"]

    command = [need(shutil.which("prometheus"), "Prometheus"), f"--web.listen-address={address}"]
    command += ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with (
        subprocess.Popen(command, stderr=subprocess.DEVNULL) as prometheus,
        Running(*producer_command) as producer,
    ):
        try:
            producer.until(lambda: "publishing" in producer.stderr)
            with Running(*monitor_command) as monitor:
                monitor.until(lambda: answer('ALERTS{alertname="R2Low",model="champion",city="Lisbon"}'), 90)
                for panel in json.loads((DOCKER / "grafana/dashboard.json").read_text())["panels"]:
                    eventually(lambda panel=panel: answer(panel["targets"][0]["expr"]), 20)
                text = httpx.get(f"http://{monitor_address}/metrics", trust_env=False).text
                monitor.terminate()
        finally:
            prometheus.kill()
    tool("promtool", "check", "metrics", input=text)
