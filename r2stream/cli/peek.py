"""`r2stream peek`: the first records, as `run` would read them."""

import heapq
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from operator import itemgetter
from typing import Any

import numpy as np

from r2stream.cli.console import say, show_rows
from r2stream.cli.request import Request
from r2stream.errors import ConnectorError, InputError, without_secrets
from r2stream.io import Batch, Piece, PlainReader, open_sides
from r2stream.rows.counts import PREDICTIONS, ROWS
from r2stream.rows.fields import Fields, Rows, unusable
from r2stream.rows.first_look import FirstLook
from r2stream.rows.rejects import MEANINGS
from r2stream.rows.segments import Segments
from r2stream.run.feeds import with_default_time
from r2stream.text.times import format_time


def _described(rows: Rows, side: str, segments: Segments, limit: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """Of one predictor, in the order of the records."""
    rejected = rows.rejected + unusable(rows)[1]
    causes = {record: each.cause for each in rejected for record in each.records[:limit].tolist()}
    records = rows.records_of(np.arange(min(rows.values.size, limit))).tolist()
    entries: list[tuple[int, dict[str, Any]]] = []
    for row, record in enumerate(records):
        values: dict[str, Any] = {"id": rows.ids.text(row)} if rows.ids else {}
        values |= {} if rows.times is None else {"time": format_time(int(rows.times[row]))}
        values |= dict(zip(segments.by, segments.names[rows.segments[row]], strict=True))
        y, p, w, _, b, _ = rows.values
        numbers = {"y_true": y if side == ROWS else (), "y_pred": p, "baseline": b, "weight": w}
        values |= {name: float(column[row]) for name, column in numbers.items() if len(column)}
        entries.append((record, values))
    entries += [(record, {}) for record in causes if record not in records]
    for record, values in sorted(entries, key=lambda entry: entry[0])[:limit]:
        if cause := causes.get(record):
            values |= {"rejected": cause, "why": f"{MEANINGS[cause]}: {rows.batch.raw(record)[:200]}"}
        yield record, {"place": rows.batch.place(record)} | values


def _batches(pieces: Iterator[Piece]) -> Iterator[Batch]:
    for piece in pieces:
        for trouble in piece.troubles.values():  # It might otherwise wait for ever.
            raise ConnectorError(trouble)
        yield from piece.decode() if piece.decode else ()


def peek_at(request: Request, limit: int) -> None:
    with ExitStack() as stack:
        sources, _ = open_sides(request.sources, (), {**request.options, "drain": True}, stack)
        settings = with_default_time(request.settings, sources).resolved(None)
        segments = Segments(settings.by, settings.max_segments, predictors=settings.predictors)
        side = PREDICTIONS if settings.id else ROWS
        fields = Fields(settings, side, segments)
        look = FirstLook(fields, resumed=False)
        shown: list[dict[str, Any]] = []
        reader = PlainReader(fields.wanted)
        pieces = (piece for source in sources for piece in source.read(reader, None, threading.Event()))
        has_records = False
        for batch in _batches(pieces):
            if not has_records:
                say(f"{batch.origin} has: {', '.join(batch.names())}")
            rows, has_records = fields.pick(batch), True
            look.see(rows, rows.rejected + unusable(rows)[1], continuous=False)
            each = (_described(own, side, segments, limit) for own in rows.by_predictor(segments))
            shown += [entry for _, entry in heapq.merge(*each, key=itemgetter(0))][: limit - len(shown)]
            if len(shown) >= limit:
                break
        if not has_records:
            raise InputError(f"{', '.join(map(without_secrets, request.sources))} has no records")
        show_rows(shown)
        if look.is_in_doubt:
            raise look.error()
