"""Time that passes only while the job waits or reads, and reading ahead with no threads."""

import threading
from bisect import bisect_right
from collections import deque
from dataclasses import replace
from random import Random

from r2stream.run.clock import Clock
from tests.simulation.crashes import Fuse

SECOND_US = 10**6
# Long enough for a thorough turn to fall due.
_LINGER_US = 2_100_000
_PIECE_COSTS_US = (0, 0, 0, 0, 1000, 1000, 150_000, _LINGER_US)


class ScriptedClock(Clock):
    """A job with nothing to read jumps to the next of `stops_us`, and past the last goes on by seconds.

    If it `lingers`, it first has a thorough turn over what it has just read, as it would in real time. With a `seed`,
    pieces take time and are prepared well ahead, and a source may be slow to start.
    """

    def __init__(self, stops_us, *, seed=None, lingers=True):
        self.stops_us = [int(stop) for stop in stops_us]
        self.true_us = self.stops_us[0]
        # How wrong the host's wall clock is.
        self.error_us = 0
        self.fuse = Fuse()
        self.random = None if seed is None else Random(seed)
        self.on_take = lambda source, piece: None
        self._lingers = lingers
        self._has_read = False
        self._started_us = 0

    def now_us(self):
        self.fuse.step("clock")
        return self.true_us + self.error_us

    def steady_s(self):
        self.fuse.step("clock")
        return (self.true_us - self.stops_us[0]) / SECOND_US

    def busy_s(self):
        return 0.0

    def wait(self, _wake, _patience_s):
        self.fuse.step("clock")
        stop = bisect_right(self.stops_us, self.true_us)
        is_starting = self.true_us < self._started_us
        if stop == len(self.stops_us) or is_starting or (self._lingers and self._has_read):
            self.true_us += _LINGER_US
        else:
            self.true_us = self.stops_us[stop]
        self._has_read = False

    def read_ahead(self, read, prepare, _wake):
        starts_us = self.true_us + (SECOND_US if self.random and self.random.random() < 0.2 else 0)
        self._started_us = max(self._started_us, starts_us)
        return _ReadAhead(self, read, prepare, starts_us)

    def took(self, source, piece):
        self._has_read = True
        self.true_us += self.random.choice(_PIECE_COSTS_US) if self.random else 0
        self.on_take(source, piece)


class _Stop(threading.Event):
    def wait(self, _seconds):
        return self.is_set()


class _ReadAhead:
    """A source that would block says again what it last said. That piece is dropped, and it is asked later."""

    def __init__(self, clock, read, prepare, starts_us):
        self._clock, self._prepare = clock, prepare
        self._source = read.func.__self__
        self._stop = _Stop()
        self._pieces = read(self._stop)
        self._queue = deque()
        self._said = None
        self._has_ended = False
        self._starts_us = starts_us

    def _fill(self, depth):
        while len(self._queue) < depth and not self._has_ended and self._clock.true_us >= self._starts_us:
            self._clock.fuse.step("source")
            piece = next(self._pieces, None)
            if piece is None:
                self._has_ended = True
                self._queue.append(None)
            elif piece == self._said:
                return
            else:
                self._said = replace(piece, decode=None, positions={}, prepared=(), leads=False)
                self._queue.append((piece, self._prepare(piece) if piece.decode else list(piece.prepared)))

    @property
    def is_ready(self):
        self._fill(1)
        return bool(self._queue)

    def take(self):
        self._fill(self._clock.random.randint(1, 4) if self._clock.random else 1)
        taken = self._queue.popleft()
        if taken:
            self._clock.took(self._source, taken[0])
        return taken

    def stop(self):
        self._stop.set()
        self._pieces.close()
