"""What a state says of itself: its settings, its counters and its troubles."""

from typing import Any

from r2stream.join.findings import unmatched_ids
from r2stream.query.history import History
from r2stream.rows.counts import PREDICTIONS, rejected_name
from r2stream.rows.rejects import MEANINGS
from r2stream.stats.figures import CHARTED, NEEDS
from r2stream.text.times import now_us

_SHOWN_IDS = 5


def about(history: History) -> dict[str, Any]:
    extent, settings = history.panes.extent(history.horizon), history.settings
    return {
        "name": settings.name,
        "by": settings.by,
        "window": settings.window,
        "step": settings.step,
        "step_length": history.axis.step.amount if history.axis.step else None,
        "in_rows": history.axis.in_rows,
        "timezone": settings.timezone,
        "joined": history.join is not None,
        "figures": {name: title for name, title in CHARTED.items() if settings.offers(NEEDS[name])},
        "segments": len(history.segments),
        "has_rows": extent is not None,
        "start": extent and history.edge(extent[0]),
        "end": extent and history.edge(extent[1]),
    }


def warnings_of(history: History) -> list[str]:
    run = history.checkpoint.health
    return [*history.checkpoint.alerts.troubles, *(run.warnings.values() if run else ())]


def health(history: History) -> dict[str, Any]:
    checkpoint, join = history.checkpoint, history.join
    counts, run, alerts = checkpoint.counts, checkpoint.health, checkpoint.alerts
    predictions = counts[PREDICTIONS]
    usable = predictions.paired + predictions.waiting + predictions.expired
    unmatched = unmatched_ids(join.findings) if join else {}

    def seconds(duration_us: int | None) -> float | None:
        return None if duration_us is None else duration_us / 1e6

    return {
        "seconds_since_commit": seconds(now_us() - run.updated_us if run else None),
        "rows_per_second": run and run.rows_per_second,
        "lag_records": run and run.lag_records,
        "unread_sources": run and run.unread_sources,
        "warnings": warnings_of(history),
        "notices": list(run.notices.values()) if run else [],
        "failing_couriers": len(alerts.troubles),
        "counts": counts.named(),
        "unmatched_ids": {side: ids[:: -(-len(ids) // _SHOWN_IDS) or 1] for side, ids in unmatched.items()},
        "coverage": predictions.paired / usable if usable else None,
        "label_delay_median_seconds": seconds(join.median_delay_us if join else None),
        "label_delay_p99_seconds": seconds(join.late_delay_us if join else None),
        "rejects": [
            {"side": side, "cause": cause, "meaning": MEANINGS[cause], "count": count}
            | {
                "examples": [
                    {"place": place, "record": record}
                    for place, record in checkpoint.examples.get(rejected_name(side, cause), ())
                ]
            }
            for side, cause, count in counts.rejected()
        ],
        "alerts": {
            "rules": alerts.rules,
            "firing": alerts.firing,
            "recent": [
                {name: event[name] for name in ("time", "state", "title", "detail")}
                for event in reversed(alerts.recent)
            ],
        },
    }
