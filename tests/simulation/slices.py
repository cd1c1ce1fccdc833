"""Streams with 20 features and a fault in a slice of them, explained by a real monitor."""

from functools import partial
from multiprocessing import Pool
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from r2stream import Monitor
from tests.support.oracle import START_S

HOUR_S = START_S // 3600 * 3600
ONE_CONDITION = ("category", "categories", "tail", "range", "missing")
LEVELS = (2, 3, 4, 6, 8, 12, 20, 50)


def features(rng, count):
    """Neighbours are correlated by 0.6, and two categories follow a number each."""
    latent = rng.normal(size=(12, count))
    for number in range(1, 12):
        latent[number] = 0.6 * latent[number - 1] + 0.8 * latent[number]
    found = {f"x{number}": latent[number] for number in range(8)}
    found |= {
        "price": np.exp(latent[8] + 3).round(2),
        "age": (40 + 12 * latent[9]).round(),
        "items": rng.poisson(3, count) + 0.0,
    }
    for number, levels in enumerate(LEVELS):
        odds = 1 / np.arange(1, levels + 1)
        draws = 1 / (1 + np.exp(-1.7 * latent[number + 7])) if number in (3, 4) else rng.random(count)
        found[f"c{number}"] = np.char.add("v", (odds.cumsum() / odds.sum()).searchsorted(draws).astype(str))
    return found | {"rating": np.where(rng.random(count) < rng.uniform(0.02, 0.25), np.nan, latent[11])}


def condition(rng, columns, kind, share, taken=()):
    """A field, and its rows: as near to `share` as that kind allows."""
    if kind == "missing":
        return "rating", np.isnan(columns["rating"])
    is_text = kind.startswith("categor")
    names = [
        name
        for name, own in columns.items()
        if (own.dtype.kind == "U") == is_text and name not in ("rating", *taken)
    ]
    values = columns[name := rng.choice(names)]
    if is_text:
        labels, counts = np.unique(values, return_counts=True)
        picks = np.argsort(np.abs(np.log(counts / len(values) / share * (1 if kind == "category" else 2.5))))
        return name, np.isin(values, labels[picks[: 1 if kind == "category" else rng.integers(2, 4)]])
    start = rng.uniform(0.1, 0.9 - share) if kind == "range" else rng.choice([0, 1 - share])
    low, high = np.quantile(values, [start, min(start + share, 1)])
    return name, (low <= values) & (values <= high)


def some_slice(rng, columns, conditions):
    while True:
        share = np.exp(rng.uniform(np.log(0.01), np.log(0.3)))
        parts = []
        for _ in range(conditions):
            parts.append(
                condition(rng, columns, rng.choice(ONE_CONDITION), share ** (1 / conditions), dict(parts))
            )
        rows = np.logical_and.reduce([own for _, own in parts])
        # A second condition that leaves out next to nothing is none.
        is_real = conditions == 1 or all(rows.sum() < 0.75 * own.sum() for _, own in parts)
        if 0.01 <= rows.mean() <= 0.3 and len(dict(parts)) == conditions and is_real:
            return set(dict(parts)), rows


class Stream(NamedTuple):
    """Four healthy hours, and then one in which R² is 0.8 in place of 0.9."""

    columns: dict
    is_now: np.ndarray
    fields: set
    rows: np.ndarray
    fault: str

    @classmethod
    def of(cls, seed, conditions, rows_an_hour=5000, fault=None, errors="normal", is_diluted=False):
        """With no `conditions`, every row has the fault. If it `is_diluted`, R² is 0.8 only within the slice."""
        rng, count = np.random.default_rng([seed, conditions]), 5 * rows_an_hour
        columns, is_now = features(rng, count), np.arange(count) >= 4 * rows_an_hour
        signal = columns["x0"] + columns["x3"] + columns["x6"] + rng.normal(size=count)
        signal *= 3 / signal.std()
        noise = rng.standard_t(4, count) / 2**0.5 if errors == "heavy" else rng.normal(size=count)
        if errors == "uneven":
            noise *= np.exp(0.5 * columns["x1"]) * np.where(columns["c2"] == "v3", 2, 1)
            noise /= noise.std()
        fields, rows = some_slice(rng, columns, conditions) if conditions else (set(), np.ones(count, bool))
        fault = fault or rng.choice(["bias", "scale", "noise"])
        shift = {
            "bias": np.ones(count),
            "scale": signal - signal[rows].mean(),
            "noise": rng.permutation(noise),
            "none": 0 * noise,
        }
        shift = shift.get(fault, noise * 2**0.5 - noise) * (rows & is_now)
        if fault in ("bias", "scale", "noise"):
            shift /= np.sqrt(np.mean(shift[is_now & rows if is_diluted else is_now] ** 2))
        columns |= {
            "request": np.arange(count) + 10**6,
            "session": np.char.mod("%x", rng.integers(0, 2**40, count)),
        }
        columns |= {"ts": HOUR_S + np.arange(count) * 3600 // rows_an_hour, "y_true": signal - noise + 50}
        return cls(columns | {"y_pred": signal + shift + 50}, is_now, fields, rows, fault)

    def monitor(self):
        monitor = Monitor("ts", "1h", explain_by="*")
        monitor.update(pa.table(self.columns))
        return monitor

    def explained(self):
        with self.monitor() as monitor:
            return monitor.explain()

    def is_right(self, fields, rows):
        """The same fields, and of the rows in either slice, 70% in both."""
        return fields == self.fields and (rows & self.rows).sum() >= 0.7 * (rows | self.rows).sum()

    def names_rightly(self, found):
        return bool(found["slice"]) and self.is_right(
            {each["field"] for each in found["slice"]}, rows_of(self.columns, found["slice"])
        )


def rows_of(columns, conditions):
    tests = {
        "=": np.equal,
        "in": np.isin,
        ">=": np.greater_equal,
        "<=": np.less_equal,
        "is missing": lambda own, _: own != own,
    }
    return np.logical_and.reduce(
        [tests[each["op"]](np.asarray(columns[each["field"]]), each["value"]) for each in conditions]
    )


def named_rightly(seeds, conditions, **more):
    """The shares of streams with the right slice, and with the right cause too."""
    results = []
    for seed in seeds:
        found = (stream := Stream.of(seed, conditions, **more)).explained()
        is_right = stream.names_rightly(found)
        results.append((is_right, is_right and found["cause"] == stream.fault))
    return np.mean(results, axis=0)


def named_falsely(seeds, fault, **more):
    return np.mean(
        [Stream.of(seed, 0, fault=fault, **more).explained()["slice"] is not None for seed in seeds]
    )


def _cells(conditions_or_errors, seeds, fault, more):
    if fault:
        return f"{named_falsely(seeds, fault, errors=conditions_or_errors):.0%}"
    return "{:.0%}; {:.0%}".format(*named_rightly(seeds, conditions_or_errors, **more))


if __name__ == "__main__":
    seeds = range(3000, 3100)
    streams = {
        "5,000 rows an hour": {},
        "1,000": {"rows_an_hour": 1000},
        "30,000": {"rows_an_hour": 30_000},
        "Heavy tails": {"errors": "heavy"},
        "Uneven errors": {"errors": "uneven"},
        "R² is 0.8 only within the slice": {"is_diluted": True},
    }
    with Pool(2) as pool:
        print("| Stream | One condition; and its cause | Two |\n|---|---|---|")
        for name, more in streams.items():
            cells = pool.map(partial(_cells, seeds=seeds, fault=None, more=more), (1, 2))
            print(f"| {name} |", " | ".join(cells), "|", flush=True)
        print("\n| Change in every row | Normal errors | Heavy tails | Uneven |\n|---|---|---|---|")
        for fault in ("none", "bias", "scale", "noise", "larger"):
            cells = pool.map(
                partial(_cells, seeds=seeds, fault=fault, more={}), ("normal", "heavy", "uneven")
            )
            print(f"| {fault} |", " | ".join(cells), "|", flush=True)
