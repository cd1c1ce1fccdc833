"""How often older windows are sent again. One late row changes every sliding window that holds it."""

from r2stream.text.durations import SECOND_US

_FREE_WINDOWS, _FREE_PER_S, _RECORDS_PER_WINDOW = 2000, 20, 10
_WAITS_PER_WINDOW = 100


class CorrectionPace:
    """Corrections go at once until they outrun the input. Then they gather, for at most a hundredth of a window."""

    def __init__(self, window_us: int) -> None:
        self._longest_wait_s = window_us / SECOND_US / _WAITS_PER_WINDOW
        self._owed = self._sent_s = 0.0
        self._records = 0

    def _still_owed(self, now_s: float, records: int) -> float:
        waited_s = now_s - self._sent_s
        paid = waited_s * _FREE_PER_S + (records - self._records) / _RECORDS_PER_WINDOW
        return max(self._owed - paid, 0.0) if waited_s < self._longest_wait_s else 0.0

    def must_wait(self, now_s: float, records: int) -> bool:
        return self._still_owed(now_s, records) > _FREE_WINDOWS

    def note_sent(self, windows: int, now_s: float, records: int) -> None:
        if windows:
            self._owed = self._still_owed(now_s, records) + windows
            self._sent_s, self._records = now_s, records

    def forgive(self) -> None:
        self._owed = 0.0
