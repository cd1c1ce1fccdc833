"""Reading a state from Python, whether a monitor is writing it or not."""

import os
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

from r2stream.errors import R2StreamError, python_errors
from r2stream.query.history import History, opened_history
from r2stream.query.verdict_text import comparison_rows
from r2stream.query.views import View, query
from r2stream.settings import Names, Settings
from r2stream.store.database import StatePath
from r2stream.text.conditions import Conditions
from r2stream.text.durations import Length

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


def _fields(by: Names) -> Names:
    return [by] if isinstance(by, str) else by


def described(kind: str, state: StatePath | None, settings: Settings, counts: dict[str, int]) -> str:
    given = {"state": state and os.fspath(state)}
    given |= {name: getattr(settings, name) for name in ("name", "time", "window", "step", "by", "id")}
    shown = ", ".join(f"{name}={value!r}" for name, value in given.items() if value)
    read = [
        f"{count:,} {name.removesuffix('.read')}" for name, count in counts.items() if name.endswith(".read")
    ]
    return f"<{kind}({shown}): {' and '.join(read) or 'nothing'} read>"


class Readable(ABC):
    """Each call sees one whole commit."""

    _figures: Names = None

    @abstractmethod
    def _history(self) -> AbstractContextManager[History]: ...

    @python_errors()
    def query(
        self,
        window: Length | None = None,
        *,
        step: Length | None = None,
        by: Names = None,
        where: Conditions = None,
        since: Any = None,
        until: Any = None,
        last: Length | None = None,
        figures: Names = None,
    ) -> pa.Table:
        """Like `r2stream query`. `by=[]` pools all segments."""
        with self._history() as history:
            view = View(window, step, _fields(by), where, since, until, last, figures or self._figures)
            return pa.concat_tables(query(history, view, typed=True))

    @python_errors()
    def compare(
        self,
        *,
        by: Names = None,
        where: Conditions = None,
        since: Any = None,
        until: Any = None,
        last: Length | None = None,
    ) -> pa.Table:
        """Like `r2stream compare`."""
        with self._history() as history:
            view = View(by=_fields(by), where=where, since=since, until=until, last=last)
            return pa.Table.from_pylist(comparison_rows(history, view))

    @python_errors()
    def explain(
        self,
        *,
        where: Conditions = None,
        since: Any = None,
        until: Any = None,
        reference_since: Any = None,
        reference_until: Any = None,
    ) -> dict[str, Any]:
        """Like `r2stream explain`."""
        from r2stream.query.explain import explain

        reference = {"reference_since": reference_since, "reference_until": reference_until}
        with self._history() as history:
            return explain(history, where, since=since, until=until, **reference)

    @python_errors()
    def plot(
        self,
        figure: str = "r2",
        *,
        window: Length | None = None,
        by: Names = None,
        where: Conditions = None,
        since: Any = None,
        until: Any = None,
        last: Length | None = None,
        timezone: str | None = None,
    ) -> Figure:
        """The dashboard's chart, of all that is stored unless a range is given. `by` gives each value a line.

        `figure` is one over time, or "predicted" or "errors" for the range's newest window.
        """
        from r2stream.page.plots import plotted
        from r2stream.page.question import Question

        bounds = {"since": since, "until": until, "last": "all" if last is None else last}
        with self._history() as history:
            question = Question(
                where=where, window=window, by=tuple(_fields(by) or ()), zone=timezone, **bounds
            )
            return plotted(history, question, figure)


class State(Readable):
    """A state file, read-only. It holds nothing open between calls, and each sees the newest commit."""

    def __init__(self, path: StatePath) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))
        with self._history():
            pass

    def _history(self) -> AbstractContextManager[History]:
        return opened_history(self.path)

    @property
    def counts(self) -> dict[str, int]:
        """What became of every row, such as "rows.counted" or "labels.rejected.null"."""
        with self._history() as history:
            return history.checkpoint.counts.named()

    def __repr__(self) -> str:
        try:
            with self._history() as history:
                return described("State", self.path, history.settings, history.checkpoint.counts.named())
        except R2StreamError as error:
            return f"<State: {error}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        return


def open(path: StatePath) -> State:
    """A state file, to query, explain, compare and plot while its monitor runs."""
    return State(path)
