"""Many streams of two models' errors in one real monitor, each looked at again and again."""

from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter
from scipy.special import ndtri

from r2stream.query.compare import OVERALL_CHANCE, evidence_of
from r2stream.query.history import History
from r2stream.stats.comparison import BASELINE
from r2stream.stats.keys import MAX_PANE
from r2stream.stats.verdicts import judge
from tests.support.oracle import START_S
from tests.support.scripted import Scripted


class Pair(NamedTuple):
    # From one row to the next, and between the two models' errors.
    autocorrelation: float
    likeness: float = 0.7
    # The model's squared error, as a share of the baseline's.
    ratio: float = 1.0
    # "errors" that follow each other; "losses", whose difference has that autocorrelation itself; "heavy" tails;
    # or "daily", where each model has a bias of its own for 24 looks.
    kind: str = "errors"

    def errors(self, rng, rows, streams, rows_a_look=10, expected_gains=None):
        def series():
            shocks = rng.normal(size=(rows + 100, streams))
            return lfilter(
                [(1 - self.autocorrelation**2) ** 0.5], [1, -self.autocorrelation], shocks, axis=0
            )[100:]

        if self.kind == "losses":
            swing = np.clip(0.3 * series(), -0.9, 0.9)
            return np.sqrt(self.ratio + swing), np.sqrt(1 - swing)
        common = self.likeness**0.5 * series()
        own, other = (common + (1 - self.likeness) ** 0.5 * series() for _ in range(2))
        if self.kind == "daily":
            days = np.arange(rows) // (24 * rows_a_look)
            biases = 0.6 * rng.normal(size=(2, days[-1] + 1, streams))[:, days]
            own, other = own + biases[0], other + biases[1]
            if expected_gains is not None:
                expected_gains[:] = biases[1] ** 2 - biases[0] ** 2
        size = np.sqrt(5 / rng.chisquare(5, (rows, streams))) if self.kind == "heavy" else 1
        return size * own * self.ratio**0.5, size * other

    def rows_for_diebold_mariano(self, power):
        """At the 5% level, two-sided, if it were told the true long-run variance."""
        own, other = self.errors(np.random.default_rng(1), 500, 8000)
        gaps = own**2 - other**2
        variance = gaps.mean(axis=0).var() * 500
        return (ndtri(0.975) + ndtri(power)) ** 2 * variance / ((1 - self.ratio) * np.mean(other**2)) ** 2


def first_verdicts(pair, streams, looks, rows_a_look, seed=0, first_look=0):
    """For each stream: the sign of its first verdict or 0, and the rows that it had then. A look comes every hour."""
    own, other = pair.errors(np.random.default_rng(seed), looks * rows_a_look, streams, rows_a_look)
    signs, rows = np.zeros(streams, int), np.full(streams, np.inf)
    run = Scripted(time="ts", window="1h", by="stream", baseline="b")
    for look in range(looks):
        new = slice(look * rows_a_look, (look + 1) * rows_a_look)
        times = START_S + 3600 * look + np.arange(rows_a_look) * 3600 // rows_a_look
        table = {"stream": np.tile(np.arange(streams), rows_a_look), "ts": times.repeat(streams)}
        run.add(
            "rows",
            table | {"y_true": 0 * own[new].ravel(), "y_pred": own[new].ravel(), "b": other[new].ravel()},
        )
        with run.job.database.transaction():
            history = History(run.job.database, run.reducer.segments)
            found = judge(
                evidence_of(history, -MAX_PANE, MAX_PANE, np.arange(streams), BASELINE), OVERALL_CHANCE
            ).signs
        is_first = (signs == 0) & (found != 0) & (look >= first_look)
        signs[is_first], rows[is_first] = found[is_first], new.stop
    run.close()
    return signs, rows


def untrue_verdicts(streams, looks, rows_a_look):
    """With daily biases: the share of streams whose first verdict is not true of the range that it has seen."""
    pair, gains = Pair(0, kind="daily"), np.empty((looks * rows_a_look, streams))
    pair.errors(np.random.default_rng(0), len(gains), streams, rows_a_look, gains)
    signs, rows = first_verdicts(pair, streams, looks, rows_a_look)
    so_far = gains.cumsum(axis=0)[np.minimum(rows, len(gains)).astype(int) - 1, np.arange(streams)]
    return np.mean(signs * so_far < 0)


def rows_against_diebold_mariano(pair, streams, looks):
    """The rows by which half, and four fifths, of the streams have the right verdict, as multiples of that test's."""
    needed = [pair.rows_for_diebold_mariano(power) for power in (0.5, 0.8)]
    signs, rows = first_verdicts(pair, streams, looks, int(3.5 * needed[1] / looks) + 1)
    return np.quantile(np.where(signs > 0, rows, 1e18), [0.5, 0.8]) / needed, needed[1]


if __name__ == "__main__":
    print(
        "| Errors | Autocorrelation | Verdicts between equals | Rows to find 5%: half; four fifths | DM's rows |"
    )
    print("|---" * 5 + "|")
    for each in (
        Pair(0),
        Pair(0.5, 0.95),
        Pair(0.8),
        Pair(0.8, 0.97),
        Pair(0.8, kind="losses"),
        Pair(0.8, kind="heavy"),
    ):
        false = np.mean(first_verdicts(each, 400, 1000, 20)[0] != 0)
        (half, most), rows = rows_against_diebold_mariano(each._replace(ratio=0.95), 200, 100)
        name = f"{each.kind}, {each.likeness} alike"
        print(
            f"| {name} | {each.autocorrelation} | {false:.1%} | {half:.1f}×; {most:.1f}× | {rows:,.0f} |",
            flush=True,
        )
    for days in (0, 7, 14):
        false = np.mean(first_verdicts(Pair(0, kind="daily"), 200, 700, 40, first_look=24 * days)[0] != 0)
        print(f"| daily, from day {days} | 0 | {false:.1%} | | |")
    print(
        f"With daily biases, {untrue_verdicts(200, 700, 40):.1%} get a verdict that is untrue of its range."
    )
