"""The state as Prometheus metrics."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from r2stream.alerts.flow import MIN_SILENCE_US, RETIRED_SPELLS, SEGMENT_SILENT
from r2stream.alerts.windows import judged_figures
from r2stream.jit import Ints
from r2stream.page.freshness import max_score_age_us
from r2stream.page.health import health
from r2stream.query.history import History
from r2stream.serve.monitors import Monitors
from r2stream.stats.figures import NEEDS
from r2stream.stats.keys import MAX_PANE
from r2stream.stats.state import empty_states
from r2stream.text.buffers import Mask
from r2stream.text.times import now_us

MAX_SEGMENTS = 1000
_RESERVED_LABELS = ("job", "instance", "le", "quantile")
_WINDOW_GAUGES = {
    "r2": ("r2", "R²"),
    "r2_low": ("r2_low", "The lower end of the 95% interval for R²"),
    "r2_high": ("r2_high", "The upper end of the 95% interval for R²"),
    "rmse": ("rmse", "The root mean squared error"),
    "mae": ("mae", "The mean absolute error"),
    "wape": ("wape_ratio", "The absolute errors as a share of the absolute targets"),
    "mape": ("mape_ratio", "The mean of each absolute error as a share of its target"),
    "bias": ("bias", "The mean of prediction less target"),
    "skill": ("skill", "One less the squared error as a share of the baseline's"),
    "skill_low": ("skill_low", "The lower end of the 95% interval for skill"),
    "skill_high": ("skill_high", "The upper end of the 95% interval for skill"),
    "n_compared": ("window_compared_rows", "Rows that have a baseline"),
    "target_std": ("target_stddev", "The target's standard deviation"),
    "pred_mean": ("prediction_mean", "The mean of the usable predictions, labelled or not"),
    "pred_std": ("prediction_stddev", "The standard deviation of the usable predictions, labelled or not"),
    "n": ("window_rows", "Rows counted"),
    "skipped": ("window_skipped_rows", "Rows skipped as invalid"),
    "coverage": ("label_coverage_ratio", "The share of predictions with a label"),
}


def _label_names(by: tuple[str, ...], taken: tuple[str, ...]) -> list[str]:
    names: list[str] = []
    for field in by:
        name = re.sub(r"[^a-z0-9]+", "_", field.lower()).strip("_")
        while not name[:1].isalpha() or name in (*_RESERVED_LABELS, *taken, *names):
            name = f"by_{name}"
        names.append(name)
    return names


def _absent(history: History, ends: Ints) -> tuple[Mask, Mask]:
    """The segments that have retired, and those that an alert says are silent. An old score must not pass for news."""
    is_silent = np.zeros(len(ends), np.bool_)
    cases = history.checkpoint.alerts.cases
    is_silent[
        [
            case.number
            for case in cases
            if case.rule == SEGMENT_SILENT and case.is_open and 0 <= case.number < len(ends)
        ]
    ] = True
    if not history.axis.is_time:
        return (history.silences[: len(ends)] >= RETIRED_SPELLS) & ~is_silent, is_silent
    retired = RETIRED_SPELLS * max(history.window_us, MIN_SILENCE_US) * history.length // history.window_us
    return (ends < ends.max(initial=-MAX_PANE) - retired) & ~is_silent, is_silent


@dataclass(eq=False)
class _Snapshot:
    history: History
    # Those that every sample will get.
    labels: dict[str, str]

    def collect(self) -> Iterator[Metric]:
        yield from self._scores()
        yield from self._health()

    def _scores(self) -> Iterator[Metric]:
        history = self.history
        ends = history.settled_ends()
        # The most recently active, and among those the first seen, so that the set of series is steady.
        omitted = np.argsort(-ends // history.length, kind="stable")[MAX_SEGMENTS:]
        is_gone, is_silent = _absent(history, ends)
        ends[omitted] = ends[is_gone] = history.horizon - 1
        windows = history.windows_ending(ends, history.length)
        labels = _label_names(history.segments.by, tuple(self.labels))
        rows = {
            tuple("(none)" if value is None else value for value in history.segments.names[segment]): row
            for row, segment in enumerate(windows.segments.tolist())
        }
        windows.states[is_silent[windows.segments]] = empty_states(1, windows.states.dtype)
        figures = judged_figures(windows.states)
        gauges = {
            name: (metric, f"{text}, in the newest window that is not provisional.")
            for name, (metric, text) in _WINDOW_GAUGES.items()
        }
        if history.axis.is_time:
            figures["age"] = np.maximum(now_us() - history.axis.starts_of(windows.panes + 1), 0) / 1e6
            gauges["age"] = ("score_age_seconds", "How long ago that window ended.")
            text = "The age past which a score is stale, given the labels' delay and the window."
            yield GaugeMetricFamily("r2stream_score_max_age_seconds", text, max_score_age_us(history) / 1e6)
        for name, (metric, text) in gauges.items():
            if history.settings.offers(NEEDS.get(name, "")):
                family = GaugeMetricFamily(f"r2stream_{metric}", text, labels=labels)
                values = figures[name].tolist()
                for label_values, row in rows.items():
                    family.add_metric(label_values, values[row])
                yield family
        yield GaugeMetricFamily(
            "r2stream_segments_omitted", "Segments past the limit on series.", len(omitted)
        )

    def _health(self) -> Iterator[Metric]:
        found = health(self.history)
        read = CounterMetricFamily("r2stream_rows", "Rows read.", labels=["side"])
        outcomes = CounterMetricFamily(
            "r2stream_outcomes", "Rows by what became of them.", labels=["side", "outcome"]
        )
        waiting = GaugeMetricFamily(
            "r2stream_waiting_rows", "Rows waiting for the other side of the join.", labels=["side"]
        )
        rejected = CounterMetricFamily("r2stream_rejected_rows", "Rows skipped.", labels=["side", "cause"])
        undone = self.history.checkpoint.undone
        by_kind: dict[str, Any] = {"read": read, "waiting": waiting, "rejected": rejected}
        for name, count in found["counts"].items():
            side, kind, *cause = name.split(".")
            family = by_kind.get(kind, outcomes)
            family.add_metric(
                [side, kind] if family is outcomes else [side, *cause], count + undone.get(name, 0)
            )
        firing = GaugeMetricFamily("r2stream_alerts_firing", "Alerts that are firing.", labels=["rule"])
        by_rule = Counter(event["rule"] for event in found["alerts"]["firing"])
        for rule in found["alerts"]["rules"]:
            firing.add_metric([rule], by_rule[rule])
        yield from (family for family in (read, outcomes, waiting, rejected, firing) if family.samples)
        for name, metric, text in (
            ("lag_records", "lag_records", "Records on the broker that are not yet read."),
            ("unread_sources", "unread_sources", "Files, partitions and services that cannot be read now."),
            ("failing_couriers", "failing_couriers", "Addresses that alerts cannot be sent to now."),
            ("seconds_since_commit", "commit_age_seconds", "How long ago the monitor last committed."),
            ("label_delay_p99_seconds", "label_delay_p99_seconds", "The learnt 99th-percentile label delay."),
        ):
            if found[name] is not None:
                yield GaugeMetricFamily(f"r2stream_{metric}", text, found[name])


@dataclass(eq=False)
class _Family(Collector):
    metric: Metric

    def collect(self) -> Iterator[Metric]:
        yield self.metric


def _rendered(metric: Metric, labels: dict[str, str]) -> tuple[bytes, bytes]:
    """Its two lines of heading, and its samples."""
    metric.samples = [each._replace(labels=labels | each.labels) for each in metric.samples]
    text, kind, samples = generate_latest(_Family(metric)).split(b"\n", 2)
    return b"%s\n%s\n" % (text, kind), samples


def families_of(history: History, labels: dict[str, str]) -> list[tuple[bytes, bytes]]:
    return [_rendered(metric, labels) for metric in _Snapshot(history, labels).collect()]


def metrics_text(monitors: Monitors) -> bytes:
    """The format wants each family once, with all of its samples together."""
    families: defaultdict[bytes, list[bytes]] = defaultdict(list)
    for served in monitors.all:
        labels = {"monitor": served.name} if served.name else {}
        found = monitors.ask_safely(served, "metrics", partial(families_of, labels=labels))
        has_failed = bool(served.failure) or (isinstance(found, Exception) and not served.is_starting)
        if isinstance(found, Exception) and len(monitors.all) == 1 and not served.name:
            raise found
        text = "Whether the monitor has failed, or its state cannot be read."
        own = [_rendered(GaugeMetricFamily("r2stream_failed", text, has_failed), labels)]
        for heading, samples in own if isinstance(found, Exception) else own + found:
            families[heading].append(samples)
    return b"".join(heading + b"".join(samples) for heading, samples in families.items())
