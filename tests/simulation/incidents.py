"""Incidents that must page, and healthy streams that must not. `python -m tests.simulation.incidents` measures them."""

import logging
import sys
from typing import NamedTuple

import numpy as np

from tests.simulation.streams import Run, Stream

SCORE = "r2<0.8"
SCENARIOS = {}


class Outcome(NamedTuple):
    run: Run
    # Each page that is owed: its rule, its segment, the hour of its cause and, if later, of the labels that show it.
    owed: tuple = ()
    # The most windows that one may take.
    limit: float = 2
    window_hours: float = 1
    # Pages that are true, though not what the scenario is about.
    allowed: tuple = ()

    def _page_for(self, rule, segment, hour, *_):
        return next(
            (page for page in self.run.fired(rule) if page.segment == segment and page.hour >= hour), None
        )

    @property
    def delays(self):
        """In windows. Infinite for a page that never came."""
        pages = [(self._page_for(*owed), owed[-1]) for owed in self.owed]
        return [(page.hour - hour) / self.window_hours if page else np.inf for page, hour in pages]

    @property
    def false_pages(self):
        true = [self._page_for(*owed) for owed in self.owed]
        return [page for page in self.run.fired() if page not in true and page.rule not in self.allowed]


def scenario(title):
    return lambda function: SCENARIOS.setdefault(title, function)


@scenario("20–50% of labels never come, and the model breaks")
def missing_labels(seed):
    stream = Stream(seed, 30, 400)
    stream.delay_labels(stream.rng.uniform(0, 2, stream.size), coverage=(0.5, 0.65, 0.8)[seed % 3])
    stream.break_where(stream.hour >= 20)
    return Outcome(Run(stream, are_labels_timed=seed % 2).until(), [(SCORE, "a", 20, 22)])


@scenario("The same, with a model that is poor from its first row")
def poor_from_the_start(seed):
    stream = Stream(seed, 12, 400)
    stream.delay_labels(stream.rng.uniform(0, 1, stream.size), coverage=0.5)
    stream.break_where(True, noise=1.5)
    return Outcome(Run(stream).until(), [(SCORE, "a", 0, 2)], limit=3)


@scenario("Started on 20 days of logs with untimed labels, broken for the last 2")
def backlog(seed):
    stream = Stream(seed, 482, 100)
    stream.delay_labels(stream.rng.uniform(0, 1, stream.size), coverage=(1.0, 0.7)[seed % 2])
    stream.break_where(stream.hour >= 432)
    return Outcome(Run(stream, from_hour=480).until(), [(SCORE, "a", 480)], limit=0.01)


@scenario("Nightly files of actuals; the model is broken from 09:00 to 15:00")
def nightly(seed):
    stream = Stream(seed, 76, 200)
    stream.delay_labels(26 - stream.hour % 24, coverage=(1.0, 0.8)[seed % 2])
    stream.break_where((stream.hour >= 57) & (stream.hour < 63))
    return Outcome(Run(stream).until(), [(SCORE, "a", 74)], limit=0.01)


def _slow_labels(seed, days, jump_day):
    stream = Stream(seed, days * 24, 20)
    stream.delay_labels(24 * stream.rng.uniform(30, 90, stream.size))
    stream.prediction = stream.prediction * np.where(stream.hour >= 24 * jump_day, 5, 1)
    return Run(stream, "1d", max_delay="90d", are_labels_timed=seed % 2).until()


@scenario("Labels take 30–90 days, and predictions jump fivefold")
def jump(seed):
    owed = [("prediction_drift", "a", 24 * 12.5)]
    return Outcome(_slow_labels(seed, 18, 12.5), owed, window_hours=24, allowed=("not_judging",))


@scenario("The same, once the first labels prove it")
def early(seed):
    owed = [("prediction_drift", "a", 24 * 12), (SCORE, "a", 24 * 12, 24 * 43)]
    return Outcome(_slow_labels(seed, 50, 12), owed, window_hours=24, allowed=("not_judging",))


@scenario("Coverage falls from 90% to 60% for good, and later R² falls to 0.7")
def coverage_falls(seed):
    stream = Stream(seed, 44, 400)
    stream.delay_labels(stream.rng.uniform(0, 1, stream.size), np.where(stream.hour < 20, 0.9, 0.6))
    stream.break_where(stream.hour >= 36, noise=1.4)
    return Outcome(
        Run(stream, are_labels_timed=seed % 2).until(),
        [("lost_labels", None, 20, 22), (SCORE, "a", 36, 38)],
        limit=3,
    )


@scenario("The worst or the best labels come first, and R² is 0.85")
def biased_labels(seed):
    stream = Stream(seed, 48, 300)
    stream.break_where(True, noise=0.7)
    ranks = np.abs(stream.truth - stream.prediction).argsort().argsort() / stream.size
    stream.delay_labels(12 * (1 - ranks, ranks, np.where(ranks > 0.7, 0.05, 1.0))[seed % 3])
    return Outcome(Run(stream, are_labels_timed=seed % 2).until())


@scenario("The 3% of labels that show the fault come 8 hours late")
def late_and_bad(seed):
    stream = Stream(seed, 44, 300)
    is_late = (stream.hour >= 20) & (stream.rng.random(stream.size) < 0.03)
    stream.truth += 10 * is_late
    stream.delay_labels(np.where(is_late, 8, 0.2))
    return Outcome(Run(stream, are_labels_timed=seed % 2).until(), [(SCORE, "a", 20, 29)], limit=5)


@scenario("Each label is corrected after 6 hours, and only the corrections show the fault")
def corrected(seed):
    stream = Stream(seed, 36, 200)
    stream.delay_labels(0.2)
    stream.corrections = (np.arange(stream.size), stream.hour + 6, stream.truth + 5 * (stream.hour >= 12))
    return Outcome(Run(stream, are_labels_timed=seed % 2).until(), [(SCORE, "a", 12, 19)])


@scenario("A new model version is bad from its first row, with `--alert-drift`")
def new_version(seed):
    # The old version stops, or goes on beside it.
    stream = Stream(
        seed,
        26,
        300,
        ("v1", "v2"),
        lambda hour, own: np.where(own == "v2", hour >= 20, (hour < 20) | seed % 2),
    )
    stream.break_where(stream.segment == "v2", noise=1.5)
    return Outcome(Run(stream, by="model").until(alert=(), alert_drift=True), [("drift", "v2", 20)])


def _with_a_sparse_one(stops):
    return lambda hour, own: np.where(own == "sparse", 0.004, ~((own == "b") & (hour >= stops)))


@scenario("One segment stops logging, beside one that was always sparse")
def segment_stops(seed):
    stream = Stream(seed, 40, 200, ("a", "b", "c", "sparse"), _with_a_sparse_one(20))
    return Outcome(Run(stream).until(), [("segment_silent", "b", 20)])


@scenario("One segment loses its labels")
def segment_loses_labels(seed):
    stream = Stream(seed, 34, 200, ("a", "b", "c", "sparse"), _with_a_sparse_one(np.inf))
    stream.delay_labels(
        stream.rng.uniform(0, 0.5, stream.size), 0.9 * ~((stream.segment == "b") & (stream.hour >= 20))
    )
    return Outcome(Run(stream, are_labels_timed=seed % 2).until(), [("lost_labels", "b", 20, 21.5)])


@scenario("50 retired segments are firing when another breaks")
def retired(seed):
    names = ["a", *(f"old{number}" for number in range(50))]
    stream = Stream(seed, 14, 100, names, lambda hour, own: (own == "a") | (hour < 3))
    stream.break_where((stream.segment != "a") | (stream.hour >= 10))
    return Outcome(
        Run(stream).until(), [(SCORE, "a", 10), *((SCORE, name, 0) for name in names[1:])], limit=3
    )


@scenario("Six segments are steadily at 0.58, on 100 rows a window with the default step")
def steadily_bad(seed):
    stream = Stream(seed, 24, 100, tuple("abcdef"))
    stream.break_where(True, noise=1.8)
    return Outcome(Run(stream, looks=10).until(), [(SCORE, name, 0) for name in "abcdef"], limit=5)


@scenario("The first records have a wrong field name")
def wrong_field(seed):
    run = Run(Stream(seed, 2, 2000), looks=20).until(fields=("prediction", "y_true"))
    return Outcome(run, [("not_judging", None, 0)], limit=0.2, allowed=("invalid>0.05",))


@scenario("The labels' ids match no prediction's")
def nothing_joins(seed):
    stream = Stream(seed, 8, 200)
    stream.delay_labels(0.1)
    return Outcome(Run(stream, label_id="y_true").until(), [("not_judging", None, 0)], limit=4)


@scenario("Every label is 0")
def stuck_labels(seed):
    stream = Stream(seed, 10, 200)
    stream.truth = np.where(stream.hour < 6, stream.truth, 0.0)
    return Outcome(Run(stream).until(), [("not_judging", "a", 6)], allowed=(SCORE,))


def cycling(seed, hours, rate, segments, *, joined):
    """Traffic ebbs twentyfold at night and halves at weekends. Predictions and errors follow both cycles."""

    def daytime(hour):
        return np.sin(2 * np.pi * (hour - 8) / 24)

    def weekend(hour):
        return hour % 168 >= 120

    names = [f"s{number}" for number in range(segments)]
    sizes = dict(
        zip(names, np.random.default_rng(seed).uniform(0.1, 1, segments) ** (segments > 1), strict=True)
    )
    size_of = np.vectorize(sizes.get)
    stream = Stream(
        seed,
        hours,
        rate,
        names,
        lambda hour, own: size_of(own) * (0.525 + 0.475 * daytime(hour)) / (1 + weekend(hour)),
    )
    stream.prediction += 4 * daytime(stream.hour) + 3 * weekend(stream.hour)
    errors = stream.rng.standard_t(5, stream.size) / np.sqrt(5 / 3)
    stream.truth = stream.prediction + errors * (
        0.9 + 0.15 * daytime(stream.hour) + 0.1 * weekend(stream.hour)
    )
    if joined:
        stream.delay_labels(
            stream.rng.exponential(0.7, stream.size), coverage=0.8 - 0.1 * weekend(stream.hour)
        )
    return stream


@scenario("Healthy, with daily and weekly cycles in traffic, predictions and error")
def cycles(seed, hours=1000):
    stream = cycling(seed, hours, 500, 3, joined=seed % 2)
    return Outcome(Run(stream, step="10m" if seed % 4 > 1 else None).until(alert_drift=True))


@scenario("The same, with 1,000 segments")
def many_cycles(seed, hours=500):
    return Outcome(Run(cycling(seed, hours, 40, 1000, joined=seed % 2)).until(alert_drift=True))


def main(words):
    logging.disable(logging.WARNING)
    print(
        "| Stream | Seeds | Paged | Median delay | Longest | False pages | In windows |\n|---|---|---|---|---|---|---|"
    )
    for title, function in SCENARIOS.items():
        if words and function.__name__ not in words:
            continue
        delays, false_pages, windows = [], 0, 0
        for seed in (seeds := range({cycles: 4, many_cycles: 4}.get(function, 20))):
            outcome = function(seed)
            delays += outcome.delays
            false_pages += len(outcome.false_pages)
            windows += outcome.run.hours / outcome.window_hours
            for page in outcome.false_pages:
                print(f"seed {seed}, hour {page.hour:.1f}: {page.event['text']}", file=sys.stderr)
        paged = (
            f"{np.isfinite(delays).mean():.0%} | {np.median(delays):.1f} | {max(delays):.1f}"
            if delays
            else "– | – | –"
        )
        print(f"| {title} | {len(seeds)} | {paged} | {false_pages} | {windows:,.0f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
