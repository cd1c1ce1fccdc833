"""A topic whose records are known beforehand, and are handed over as the clock reaches them."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from types import MappingProxyType

import numpy as np
import pyarrow as pa

from r2stream.io import Batch, Piece, Spelling


@dataclass(frozen=True)
class Mishap:
    """What befalls one lane for a while."""

    # "lags": its records can be fetched only `lag_us` after they arrive. "stalls": none can, though its end is known.
    # "is silent": it has no leader, so nothing is known. "is gone": it was deleted, with what was unread.
    kind: str
    lane: int
    from_us: int
    until_us: int = 2**62
    lag_us: int = 0


class ScriptedSource:
    """`columns` are arrays or lists. Each record has its time of arrival, and may have a lane's number.

    Those at the indices `malformed` cannot be parsed. A record's place is its index. If the clock has a seed, so has
    the choice of lanes and sizes for each piece.
    """

    is_timed = may_turn_continuous = False
    is_endless = True
    names = MappingProxyType({})
    backlog_unit = "records"

    def __init__(
        self, clock, name, columns, arrivals_us, *, lanes=None, mishaps=(), malformed=(), piece_rows=50_000
    ):
        self._clock, self.name = clock, name
        table = pa.table(columns)
        self._columns = {field: table[field].combine_chunks() for field in columns}
        self._mishaps, self._piece_rows = mishaps, piece_rows
        arrivals_us = np.asarray(arrivals_us, np.int64)
        lanes = np.zeros(len(arrivals_us), np.int64) if lanes is None else np.asarray(lanes)
        self._is_malformed = np.zeros(len(arrivals_us), np.bool_)
        self._is_malformed[list(malformed)] = True
        order = arrivals_us.argsort(kind="stable")
        self._records = {lane: order[lanes[order] == lane] for lane in np.unique(lanes).tolist()}
        self._arrivals_us = {lane: arrivals_us[own].tolist() for lane, own in self._records.items()}
        # Unless it is, a read ends with what had arrived when it began, as with --drain.
        self.continuous = True
        # Each record's time, if the source is to look ahead as a folder does, and tell its floor.
        self.times_us = None
        self.acknowledged = {}
        # If given, it numbers each batch, from its first record, as if it came from a file.
        self.file_of = None

    def lane_name(self, lane):
        return f"{self.name}[{lane}]"

    def read(self, reader, positions, stop):
        offsets = {lane: (positions or {}).get(self.lane_name(lane), 0) for lane in self._records}
        limit_us = 2**62 if self.continuous else self._clock.true_us
        spelling = Spelling(may_stop=False)
        while not stop.is_set():
            ends, fetchable, silent = self._look(limit_us)
            runs = self._fetch(offsets, fetchable)
            unread = {lane: end - offsets[lane] for lane, end in ends.items() if end > offsets[lane]}
            yield Piece(
                partial(self._decode, runs, reader.wanted, spelling) if runs else None,
                {self.lane_name(lane): offsets[lane] for lane in runs},
                {self.lane_name(lane): count for lane, count in (unread | dict.fromkeys(silent, 0)).items()},
                troubles={self.lane_name(lane): f"{self.lane_name(lane)} has no leader" for lane in silent},
                floor_us=self._floor_us(offsets) if unread else None,
            )
            if not (self.continuous or unread or silent):
                return

    def _look(self, limit_us):
        """By lane: where its records end, and how far they can be fetched. Also the lanes that do not answer."""
        now_us = self._clock.true_us
        ends = {lane: bisect_right(own, min(now_us, limit_us)) for lane, own in self._arrivals_us.items()}
        fetchable, silent, gone = dict(ends), set(), set()
        for mishap in self._mishaps:
            lane = mishap.lane
            if lane in ends and mishap.from_us <= now_us < mishap.until_us:
                lagged = bisect_right(self._arrivals_us[lane], now_us - mishap.lag_us)
                fetchable[lane] = min(fetchable[lane], lagged if mishap.kind == "lags" else 0)
                {"is silent": silent, "is gone": gone}.get(mishap.kind, set()).add(lane)
        return {lane: end for lane, end in ends.items() if lane not in gone}, fetchable, sorted(silent - gone)

    def _fetch(self, offsets, fetchable):
        lanes = [lane for lane, end in fetchable.items() if end > offsets[lane]]
        random, runs = self._clock.random, {}
        if random and lanes and random.random() < 0.3:
            lanes = [random.choice(lanes)]
        for lane in lanes:
            most = random.randint(1, self._piece_rows) if random else self._piece_rows
            start, offsets[lane] = offsets[lane], min(offsets[lane] + most, fetchable[lane])
            runs[lane] = self._records[lane][start : offsets[lane]]
        return runs

    def _floor_us(self, offsets):
        if self.times_us is None:
            return None
        unread = np.concatenate([own[offsets[lane] :] for lane, own in self._records.items()])
        return int(self.times_us[unread].min())

    def _decode(self, runs, wanted, spelling):
        records = np.concatenate(list(runs.values()))
        is_malformed = self._is_malformed[records]
        indices = pa.array(records, mask=is_malformed)
        batch = Batch(
            size=len(records),
            columns={
                name: self._columns[name].take(indices) for name in wanted.names if name in self._columns
            },
            origin=self.name,
            place=lambda row: str(records[row]),
            raw=lambda row: f"record {records[row]} of {self.name}",
            names=lambda: list(self._columns),
            has_schema=False,
            faults={"malformed": is_malformed.nonzero()[0]} if is_malformed.any() else {},
            spelling=spelling,
            lanes=list(zip(map(self.lane_name, runs), accumulate(map(len, runs.values())), strict=True)),
            source=self.file_of(int(records[0])) if self.file_of else 0,
        )
        return [batch]

    def committed(self, positions):
        self._clock.fuse.step("source")
        self.acknowledged |= positions

    def close(self):
        """It holds nothing."""
