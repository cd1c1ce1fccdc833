"""A model's predictions and labels over days or months, run through the real job, and the pages that it sends."""

import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from r2stream.alerts.options import AlertOptions
from r2stream.alerts.watch import Watch
from r2stream.text.durations import parse_duration
from tests.simulation.clock import SECOND_US, ScriptedClock
from tests.simulation.process import turns
from tests.simulation.sources import ScriptedSource

HOUR_US = 3600 * SECOND_US
# A Monday.
START_US = 1_767_571_200 * SECOND_US


class Page(NamedTuple):
    hour: float
    state: str
    rule: str
    segment: str | None
    event: dict


class Stream:
    """A healthy model, with an R² of 0.9, until a scenario changes its arrays. Times are hours from the start."""

    def __init__(self, seed, hours, rate, segments=("a",), traffic=lambda hour, segment: 1.0):
        """`rate` is each segment's rows an hour, where `traffic` is 1."""
        self.rng, self.hours = np.random.default_rng(seed), hours
        hour = np.sort(self.rng.uniform(0, hours, self.rng.poisson(hours * rate * len(segments))))
        segment = self.rng.choice(segments, len(hour))
        keep = self.rng.random(len(hour)) < traffic(hour, segment)
        self.hour, self.segment, self.size = hour[keep], segment[keep], int(keep.sum())
        self.prediction = self.rng.normal(20, 3, self.size)
        self.error = self.rng.normal(0, 1, self.size)
        self.truth = self.prediction + self.error
        # When each label comes. None if it comes with its prediction, and infinite if it never does.
        self.label_hour = None
        # Labels that come a second time: their rows, hours and new values.
        self.corrections = (np.empty(0, np.int64), np.empty(0), np.empty(0))

    def break_where(self, broken, noise=2.65):
        """To an R² of 0.2, by default."""
        self.prediction = self.prediction + broken * self.rng.normal(0, noise, self.size)

    def delay_labels(self, hours, coverage=1.0):
        self.label_hour = np.where(self.rng.random(self.size) < coverage, self.hour + hours, np.inf)

    def sources(self, clock, *, are_labels_timed, fields):
        def source(name, columns, arrivals_us):
            """A look takes seconds of scripted time, and rows that kept coming would keep it from ending."""
            look_us = clock.stops_us[1] - clock.stops_us[0]
            return ScriptedSource(clock, name, columns, -(-arrivals_us // look_us) * look_us)

        times_us = START_US + (self.hour * HOUR_US).astype(np.int64)
        rows = {
            "ts": times_us.astype("M8[us]"),
            "city": self.segment,
            "model": self.segment,
            fields[0]: self.prediction,
        }
        if self.label_hour is None:
            return [source("rows", rows | {fields[1]: self.truth}, times_us)], []
        ids = np.flatnonzero(np.isfinite(self.label_hour))
        firsts = (ids, self.label_hour[ids], self.truth[ids])
        ids, hours, values = map(np.concatenate, zip(firsts, self.corrections, strict=True))
        arrivals_us = START_US + (hours * HOUR_US).astype(np.int64)
        labels = {"id": ids, fields[1]: values}
        labels |= {"kafka:time": arrivals_us.astype("M8[us]")} if are_labels_timed else {}
        outcomes = source("labels", labels, arrivals_us)
        outcomes.is_timed = are_labels_timed
        return [source("rows", rows | {"id": np.arange(self.size)}, times_us)], [outcomes]


class _Pager:
    name = label = "pager"
    trouble, unsent = None, ()

    def __init__(self, clock):
        self._clock, self.pages = clock, []

    def take(self, events):
        hour = (self._clock.true_us - START_US) / HOUR_US
        self.pages += [
            Page(hour, each["state"], each["rule"], next(iter(each["segment"].values()), None), each)
            for each in events
        ]


class Run:
    """With the README's flags, and no more. Each call of `until` is a restart."""

    def __init__(self, stream, window="1h", *, from_hour=0, looks=2, are_labels_timed=False, **settings):
        """The job gets a look at the stream `looks` times a window."""
        self._folder = tempfile.TemporaryDirectory()
        self.state, self._stream, self._are_labels_timed = (
            Path(self._folder.name, "s.db"),
            stream,
            are_labels_timed,
        )
        window_us = parse_duration(window, "window")
        end_us = START_US + int(stream.hours * HOUR_US) + 1
        self.clock = ScriptedClock(range(START_US + int(from_hour * HOUR_US), end_us, window_us // looks))
        self.settings = {"time": "ts", "by": "city", "window": window}
        self.settings |= {} if stream.label_hour is None else {"id": "id", "max_delay": "14d"}
        self.settings |= settings
        self.hours = stream.hours - from_hour
        self.pager = _Pager(self.clock)
        self.pages = self.pager.pages

    def turns(self, hour=None, *, fields=("y_pred", "y_true"), **alerts):
        options = AlertOptions(**{"alert": ("r2<0.8",)} | alerts)

        @contextmanager
        def watch(job):
            if options.are_on:
                job.watch = Watch(job.settings, job.checkpoint, [self.pager], options)
            yield

        sources = self._stream.sources(self.clock, are_labels_timed=self._are_labels_timed, fields=fields)
        until_us = min(START_US + int((hour or self._stream.hours) * HOUR_US), self.clock.stops_us[-1])
        return turns(
            self.state, self.clock, self.settings, *sources, until_us=until_us + 5 * SECOND_US, watch=watch
        )

    def until(self, hour=None, **options):
        *_, self.job = self.turns(hour, **options)
        return self

    def fired(self, *rules):
        return [page for page in self.pages if page.state == "firing" and (not rules or page.rule in rules)]

    @property
    def story(self):
        return "\n".join(f"{page.hour:8.1f} {page.event['text']}" for page in self.pages)
