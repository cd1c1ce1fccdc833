"""When a job that reads sources stops to commit and send."""

from collections.abc import Iterator
from contextlib import contextmanager

from r2stream.rows.progress import Inflow
from r2stream.run.clock import Clock

_PROMPT_S = 0.1
_REPLAY_S = 1.0
_THOROUGH_S = 2.0
_IDLE_S = 0.25
# Committing and sending may take this share of the time, however many segments there are.
_MAX_BUSY_SHARE = 0.25
# Jobs that share a process take about this share together, though none puts its turn off for longer than that.
_SHARED_BUSY_SHARE, _MAX_SHARED_REST_S = 0.03, 8.0
# The longer nothing has changed, the less often it looks, down to this.
_QUIET_THOROUGH_S = 10.0


class Schedule:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._allowed_at = self._thorough_at = clock.steady_s()
        self._changed_at = self._allowed_at
        self.has_changes = False

    @property
    def patience_s(self) -> float:
        return max(self._allowed_at - self._clock.steady_s(), 0.005) if self.has_changes else _IDLE_S

    def is_due(self, *, has_begun: bool) -> bool:
        """`has_begun` says that the clock has reached a window."""
        now_s = self._clock.steady_s()
        return now_s >= self._allowed_at and (self.has_changes or has_begun or now_s >= self._thorough_at)

    @contextmanager
    def turn(self, inflow: Inflow, *, is_forced: bool) -> Iterator[bool]:
        """Yields whether it is to be thorough."""
        is_thorough = self._clock.steady_s() >= self._thorough_at
        # Not the wall clock: one slow disk write must not cause a pause.
        busy_from = self._clock.busy_s()
        yield is_thorough
        busy_s, now_s = 0.0 if is_forced else self._clock.busy_s() - busy_from, self._clock.steady_s()
        shared_s = min(busy_s * (self._clock.peers - 1) / _SHARED_BUSY_SHARE, _MAX_SHARED_REST_S)
        pause_s = _REPLAY_S if inflow.is_replaying else _PROMPT_S if self.has_changes else 0.0
        self._allowed_at = now_s + max(pause_s, busy_s / _MAX_BUSY_SHARE, shared_s)
        if self.has_changes:
            self._changed_at = now_s
            self._thorough_at = min(self._thorough_at, now_s + _THOROUGH_S)
        self.has_changes = False
        if is_thorough:
            self._thorough_at = now_s + min(
                max((now_s - self._changed_at) / 4, _THOROUGH_S), _QUIET_THOROUGH_S
            )
