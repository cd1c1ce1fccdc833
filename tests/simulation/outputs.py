"""Comparing what users can see, in the state file and at the sink, with the oracle."""

import math
from collections import defaultdict

from r2stream.join.baselines import Baselines
from r2stream.join.kept import Kept
from r2stream.query.views import View, query
from r2stream.rows.notes import read_note
from r2stream.rows.sample import LARGEST_ROWS, Kind
from r2stream.stats.keys import MAX_PANE
from r2stream.store.kept_table import KeptTable
from r2stream.store.sample_table import SampleTable
from tests.simulation.oracle import Sums
from tests.simulation.promises import require
from tests.simulation.sinks import rows_of

_COLUMNS = {"model", "window_end", "provisional"}
_COLUMNS |= {"n", "skipped", "predictions", "coverage", "r2", "ss_res", "target_mean"}


def by_window(world, tables):
    """The last row for each segment and last pane."""
    step = world.step_rows if world.axis == "rows" else world.step_us
    return {
        (row.get("model"), 0 if world.axis == "none" else row["window_end"] // step - 1): row
        for row in rows_of(tables, _COLUMNS)
    }


def check_windows(where, found, expected):
    for key, figures in expected.items():
        require(key in found, where, "lacks the window", key, figures)
        row = found[key]
        for name in figures.keys() & row.keys():
            value, exact = row[name], figures[name]
            if exact is None:
                is_right = value is None or math.isnan(value)
            else:
                is_right = value is not None and abs(value - exact) <= 1e-11 * max(1, abs(exact))
            require(is_right, where, "has a wrong window:", key, name, value, "is not", exact)


def check_counters(counts, expected):
    found = {name: count for name, count in counts.named().items() if count}
    for side in ("rows", "predictions", "labels"):
        own = {name: count for name, count in found.items() if name.startswith(f"{side}.")}
        require(sum(own.values()) == 2 * own.get(f"{side}.read", 0), "not every row is in one counter:", own)
    require(found == expected, "the counters are wrong:", found, "are not", expected)


def stored_rows(history):
    baselines = Baselines(history.settings, history.segments)
    kept = Kept(
        KeptTable(history.database), history.join, history.join.delay_us, baselines, is_mirrored=False
    )
    kept.load()
    return kept.count


def check_state(history, oracle):
    """Returns its windows."""
    world = oracle.world
    check_counters(history.checkpoint.counts, oracle.counters())
    kept_rows = stored_rows(history) if world.is_join else 0
    require(kept_rows == oracle.kept_rows, "the state file keeps", kept_rows, "rows, not", oracle.kept_rows)
    if (
        history.join and history.join.stale
    ):  # A longer delay spilled on opening. The next commit rebuilds them.
        return {}
    extent = history.panes.extent()
    require(not extent or extent[0] >= oracle.first_pane, "the state file still has pruned panes")
    found, expected = by_window(world, list(query(history, View(history.settings.window)))), oracle.windows()
    expected = {key: figures for key, figures in expected.items() if figures["predictions"]}
    check_windows("the state file", found, expected)
    require(
        found.keys() == expected.keys(), "the state file has stray windows:", found.keys() - expected.keys()
    )
    if world.is_browsable:
        check_samples(history, oracle)
    return found


def check_samples(history, oracle):
    """Every kind has only rows that count, each with its own feature; and no largest error is missing."""
    pairs, found = defaultdict(list), defaultdict(list)
    for scored in oracle.scored:
        if scored.pane >= oracle.first_pane and Sums.of(scored).n:
            pairs[scored.pane, scored.record.segment].append((scored.label.y, scored.record.p))
    for sample in SampleTable(history.database).every(history.horizon, MAX_PANE):
        for row, note in zip(sample.rows, sample.notes.to_pylist(), strict=True):
            key = (row["pane"], *(history.segments.names[row["segment"]] or [None]))
            features = {name: float(value) for name, value in read_note(note)[1].items()}
            kept = () if sample.kind is Kind.FAIR else history.settings.explain_by
            require(features == dict.fromkeys(kept, row["p"]), "a wrong feature:", note)
            if sample.kind is not Kind.PREDICTIONS and abs(row["y"]) <= 1e50:
                require((row["y"], row["p"]) in pairs[key], "a sampled row that does not count:", row)
            if sample.kind is Kind.LARGEST:
                found[key].append(abs(row["y"] - row["p"]))
    for key, own in pairs.items():
        expected = sorted(abs(y - p) for y, p in own if y != p)[-LARGEST_ROWS:]
        require(
            sorted(found[key]) == expected, "the largest errors of", key, "are", found[key], "not", expected
        )


class Upserts:
    """What a reader of the sink would hold."""

    def __init__(self, sink):
        self._sink, self._seen = sink, 0
        self.rows = {}

    def check(self, oracle, now_us, **which):
        """Call it before each pruning, and whenever all that is due should have been sent."""
        fresh = by_window(oracle.world, self._sink.tables[self._seen :])
        self._seen = len(self._sink.tables)
        self.rows |= fresh
        panes = {(scored.record.segment, scored.pane) for scored in oracle.scored} if fresh else ()
        for segment, last in fresh:
            first = last - oracle.world.length + 1
            require(first >= oracle.first_pane, "a partly pruned window was sent:", segment, last)
            has_rows = any((segment, pane) in panes for pane in range(first, last + 1))
            require(has_rows, "the sink has a stray window:", segment, last)
        expected = oracle.windows(begun_by_us=now_us, **which)
        check_windows("the sink", self.rows, expected)
        return expected.keys()
