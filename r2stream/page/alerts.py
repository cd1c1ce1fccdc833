"""The alerts, each with the view that shows it, and with its figure as it is now."""

from typing import Any

import msgspec

from r2stream.alerts.windows import Windows
from r2stream.page.scope import Scope
from r2stream.page.words import shown
from r2stream.stats.figures import CHARTED
from r2stream.store.checkpoint import Event


def _view(event: Event) -> dict[str, str]:
    """An event of format 1 has none."""
    segment = {"filter": msgspec.json.encode(event["segment"]).decode()} if event["segment"] else {}
    return dict(event.get("view", segment))


def _described(scope: Scope, event: Event) -> dict[str, Any]:
    texts = {name: scope.zone.retold(event[name]) for name in ("time", "detail")}
    return {"state": event["state"], "title": event["title"], "view": _view(event)} | texts


def alerts(newest: Scope, of_all: Scope) -> dict[str, Any]:
    """A segment that the page lists has its figure from the same window as there."""
    history, notes = newest.history, newest.history.checkpoint.alerts
    size, firing = len(history.segments), []
    listed, other = (Windows(each.explainer.totals(each.period), size, 0, 0) for each in (newest, of_all))
    for case in sorted((case for case in notes.cases if case.event), key=lambda case: case.opened_us):
        assert case.event
        if not newest.concerns(case.event):
            continue
        found, figure = _described(newest, case.event), case.event.get("figure")
        if figure and 0 <= case.number < size:
            now = listed if newest.within[case.number] else other
            found |= {
                "figure": CHARTED.get(figure, figure),
                "at_firing": shown(figure, case.event["value"]),
                "now": shown(figure, now[figure][case.number]) if now["rows"][case.number] else "no rows",
            }
        firing.append(found)
    recent = [_described(newest, event) for event in reversed(notes.recent) if newest.concerns(event)]
    return {"rules": notes.rules, "firing": firing, "recent": recent}
