"""The monitors behind one port."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from r2stream.alerts.failures import stored_failure
from r2stream.errors import InputError, R2StreamError, log
from r2stream.page.standing import STATES, failed, glance
from r2stream.query.history import History
from r2stream.serve.answers import Answers, Budget
from r2stream.store.database import StatePath

_UNKNOWN: dict[str, Any] = {"score": None, "age": None, "coverage": None, "trend": [], "alerts": []}


class NoSuchMonitor(InputError):
    pass


@dataclass(eq=False)
class Served:
    """Whoever runs the monitor keeps the last two up to date."""

    state: StatePath
    name: str | None = None
    # Why it has stopped.
    failure: str | None = None
    # Until its first commit, a state that cannot be read is no fault.
    is_starting: bool = False


class Monitors:
    def __init__(self, served: Sequence[Served]) -> None:
        budget = Budget()
        self._answers = {each: Answers(each.state, budget) for each in served}
        errors = [
            error for each in served if not each.is_starting and (error := self._take_stored_name(each))
        ]
        if len(errors) == len(served):
            self.close()
            raise errors[0]
        for error in errors:
            log.warning("%s", error)
        if len(served) > 1:
            names = [each.name or Path(each.state).stem for each in served]
            for each, name, count in zip(served, names, map(Counter(names).get, names), strict=True):
                each.name = name if count == 1 else str(each.state)

    def _take_stored_name(self, served: Served) -> R2StreamError | None:
        try:
            stored = self._answers[served].stored_name()
        except R2StreamError as error:
            return error
        served.name = served.name or stored
        return None

    @property
    def all(self) -> list[Served]:
        return list(self._answers)

    def named(self, name: str | None) -> Served:
        found = [each for each in self.all if name in (None, each.name)]
        if len(found) != 1:
            names = ", ".join(each.name or "" for each in self.all)
            raise NoSuchMonitor(
                f"monitor is one of: {names}" if names else "this server's monitor has no name"
            )
        return found[0]

    def ask[T](self, served: Served, question: str, answer: Callable[[History], T]) -> T:
        return self._answers[served].get(question, answer)

    def ask_safely[T](self, served: Served, question: str, answer: Callable[[History], T]) -> T | Exception:
        """For an answer about all of them, which one must not spoil."""
        try:
            return self.ask(served, question, answer)
        except Exception as error:
            return error

    def with_failure(self, served: Served, known: dict[str, Any] | Exception) -> dict[str, Any]:
        """A standing or a glance, with what this process, or the monitor's own, knows of a failure."""
        failure = served.failure
        is_working = (
            not isinstance(known, Exception) and known["is_running"] and "waiting" not in known["problems"]
        )
        if not (failure or is_working):
            failure = next((event["detail"] for event in stored_failure(served.state).firing), None)
        if not isinstance(known, Exception):
            return failed(failure, known) if failure else known
        if served.is_starting and not failure:
            return {"state": "waiting", "problems": {"waiting": "It is starting."}, "age": None}
        why = str(known) if isinstance(known, R2StreamError) else f"its state cannot be shown: {known!r}"
        return failed(failure or why, {"age": None})

    def overview(self) -> list[dict[str, Any]]:
        """Worst first."""
        found = [
            {"name": each.name} | _UNKNOWN | self.with_failure(each, self.ask_safely(each, "glance", glance))
            for each in self.all
        ]
        return sorted(
            found, key=lambda each: (STATES.index(each["state"]), -len(each["alerts"]), each["name"])
        )

    def can_any_be_read(self) -> bool:
        return any(not self._take_stored_name(each) for each in self.all)

    def close(self) -> None:
        for answers in self._answers.values():
            answers.close()
