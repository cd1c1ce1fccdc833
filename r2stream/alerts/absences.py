"""Segments that have stopped logging, or have lost their labels, while others go on."""

import math
import re
from collections.abc import Sequence

import numpy as np

from r2stream.alerts.past import Past
from r2stream.alerts.rules import Verdict
from r2stream.alerts.siblings import ages_of, siblings_of
from r2stream.jit import Floats, Ints
from r2stream.text.buffers import Mask

_SPELLS = 43
# A silence is judged on this many of its newest spells, so a segment with few rows in each never pages.
_JUDGED = 3
_USUAL_SPELLS = 8
# By chance, none of this many expected rows comes about once in a million times.
_TELLING_ROWS = 14
# Coverage has fallen once it is under this share of what it was: for all segments together, and for one.
_FALLEN = 0.8
_LOST = 0.5
# Versions replace each other. A new city is no reason for an old one to stop.
_VERSION_FIELD = re.compile("model|version|variant|release|revision|experiment|predictor", re.IGNORECASE)


def version_fields(by: Sequence[str]) -> list[int]:
    return [index for index, field in enumerate(by) if _VERSION_FIELD.search(field)]


def telling_rows(segments: int = 1) -> float:
    return _TELLING_ROWS + math.log(max(segments, 1))


def judge_silence(past: Past, end: int, spell: int) -> tuple[Verdict, Mask]:
    """A `spell` is the shortest silence that counts, in panes. Also says which have handed over to a new sibling."""
    rows = past.grid(end, spell, _SPELLS, "rows")
    has_rows, current = rows > 0, past.history.frontier.current
    gaps = np.maximum(end - 1 - current, 0) // spell
    expected = np.zeros(len(current))
    if not gaps.any():
        return Verdict(gaps > 0, gaps == 0, expected), gaps > 0
    before = np.minimum(gaps + 1 + np.arange(_USUAL_SPELLS)[:, np.newaxis], _SPELLS - 1)
    ages = ages_of(past, end, spell, _SPELLS)
    lately = np.where(before < ages - 1, np.take_along_axis(rows, before, axis=0), np.nan)
    lately = np.where((~np.isnan(lately)).sum(axis=0) >= _JUDGED, np.fmin.reduce(lately), 0.0)
    everyone = rows.sum(axis=1)
    for age in range(_JUDGED):
        usual = past.usual_rows(end - (age + 1) * spell, end - age * spell)
        # With no earlier day to go by, it should have ebbed as the others have.
        ebb = np.minimum(everyone[age] / np.maximum(everyone[np.minimum(gaps, _SPELLS - 1)] - lately, 1), 1.0)
        expected += np.where(
            (age < gaps) & (everyone[age] >= _JUDGED), np.where(np.isnan(usual), lately * ebb, usual), 0.0
        )
    newcomers = np.where(
        (ages < gaps.clip(max=_SPELLS) + _SPELLS - _USUAL_SPELLS) & (ages < _SPELLS), rows[0], np.nan
    )
    newcomers[ages >= ages.max()] = np.nan
    # Rows that have lost their segment's value are a fault, and no successor.
    newcomers[
        [
            each
            for each in np.flatnonzero(newcomers > 0).tolist()
            if not all(past.history.segments.names[each])
        ]
    ] = np.nan
    successors = siblings_of(past.history.segments).most(newcomers, version_fields(past.history.segments.by))
    has_handed_over = (gaps > 0) & (successors >= np.maximum(lately / 3, 1))
    fires = (expected >= telling_rows(int(has_rows.any(axis=0).sum()))) & (gaps > 2 * _usual_pauses(has_rows))
    return Verdict(fires & ~has_handed_over, gaps == 0, expected), has_handed_over


def _usual_pauses(has_rows: Mask) -> Ints:
    """The longest, for a segment that comes and goes all the time. One or two may have been nights, or outages."""
    pause, longest, count = np.zeros((3, has_rows.shape[1]), np.int64)
    has_begun = np.zeros(has_rows.shape[1], np.bool_)
    for row in has_rows[::-1]:
        count += row & (pause > 0)
        longest = np.where(row, np.maximum(longest, pause), longest)
        has_begun |= row
        pause = np.where(row, 0, pause + has_begun)
    return np.where(count > 2, longest, 0)


class Coverages:
    """Of the newest settled spells, beside that of earlier ones."""

    def __init__(self, past: Past, end: int, spell: int) -> None:
        self._past, self._low = past, end - spell
        self._usable, self._labelled = (
            past.grid(end, spell, _SPELLS, name) for name in ("usable_predictions", "n")
        )
        # In one spell.
        self.usual_labels = self._labelled[_JUDGED:].sum(axis=0) / np.maximum(
            (self._usable[_JUDGED:] > 0).sum(axis=0), 1
        )

    @staticmethod
    def _compare(usable: Floats, labelled: Floats, share: float) -> tuple[Floats, Floats, Mask]:
        """Now, as usual, and where it is surely under `share` of that."""
        usual = labelled[_JUDGED:].sum(axis=0) / usable[_JUDGED:].sum(axis=0)
        # One spell, or as many as it takes to tell.
        rows, found = (column[:_JUDGED].cumsum(axis=0) for column in (usable, labelled))
        doubt = np.sqrt(rows * usual * (1 - share * usual))
        is_short = (found < share * usual * rows) & (usual * rows - found >= 4.5 * doubt + 4)
        now = labelled[0] / usable[0]
        is_short &= usual * rows >= telling_rows(usable.shape[1])
        has_history = (usable[_JUDGED:] > 0).sum(axis=0) >= 2
        return now, usual, is_short.any(axis=0) & (now < share * usual) & has_history

    def overall(self, among: Mask) -> tuple[float, float, bool]:
        """Now, as usual, and whether it has fallen."""
        usable, labelled = (
            np.nansum(each[:, among], axis=1, keepdims=True) for each in (self._usable, self._labelled)
        )
        now, usual, has_fallen = self._compare(usable, labelled, _FALLEN)
        is_news = has_fallen[0] and not self._is_seasonal((now + usual) / 2, pooled=True)[0]
        return float(now[0]), float(usual[0]), bool(is_news)

    def by_segment(self, usual_then: Floats) -> Verdict:
        now, usual, is_lost = self._compare(self._usable, self._labelled, _LOST)
        if is_lost.any():
            is_lost &= ~self._is_seasonal((now + usual) / 2, pooled=False)
        is_back = (now >= _FALLEN * usual_then) & (self._labelled[0] >= _JUDGED)
        return Verdict(is_lost, is_back, usual - now, [usual])

    def _is_seasonal(self, line: Floats, *, pooled: bool) -> Mask:
        """Whether this time of day, or of the week, was under the line each time."""
        length, found = self._past.history.length, np.zeros(len(line), np.bool_)
        for panes in self._past.seasons(self._low, length):
            totals = [self._past.total(pane, pane + length) for pane in panes]
            labelled, usable = (
                np.array([each[name] for each in totals]) for name in ("n", "usable_predictions")
            )
            if pooled:
                labelled, usable = (
                    labelled.sum(axis=1, keepdims=True),
                    np.nansum(usable, axis=1, keepdims=True),
                )
            found |= np.fmax.reduce(labelled / np.where(usable > 0, usable, np.nan)) < line
        return found
