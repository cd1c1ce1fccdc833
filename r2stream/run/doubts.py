"""The sources' doubts about the scores. None lapses until it has reached someone."""

from collections.abc import Mapping

from r2stream.store.checkpoint import Checkpoint

# Long enough for whoever only polls the page or the metrics.
ALERTED_S = 3600.0


class Doubts:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        # Not stored, since an alert of a run that is down tells nobody.
        self._alerted_s: dict[str, float] = {}

    def add(self, doubts: Mapping[str, str]) -> None:
        self._checkpoint.doubts |= doubts
        for name in doubts:
            self._alerted_s.pop(name, None)

    def note_alerted(self, now_s: float) -> None:
        """Call it once their alerts are stored, from where they are sent until they arrive."""
        for name in list(self._checkpoint.doubts):
            if now_s >= self._alerted_s.setdefault(name, now_s) + ALERTED_S:
                del self._checkpoint.doubts[name], self._alerted_s[name]

    def take(self) -> list[str]:
        """For a run that is about to fail with them."""
        taken, self._checkpoint.doubts = self._checkpoint.doubts, {}
        return list(taken.values())
