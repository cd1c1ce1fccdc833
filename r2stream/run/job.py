"""One monitor at work. The command, `Monitor` and Spark differ only in how its rows come and its windows go."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from r2stream.alerts.ledger import Ledger
from r2stream.alerts.options import AlertOptions
from r2stream.errors import InputError, in_python_terms, log
from r2stream.io import Source
from r2stream.query.history import History, results_of
from r2stream.query.results import Results
from r2stream.rows.delta import Delta
from r2stream.rows.progress import Inflow
from r2stream.rows.reducer import Prepared
from r2stream.run.clock import Clock
from r2stream.run.delivery import Delivery, Turn
from r2stream.run.doubts import Doubts
from r2stream.run.feeds import Feed, Feeds
from r2stream.run.opening import open_parts
from r2stream.run.pacing import CorrectionPace
from r2stream.run.schedule import Schedule
from r2stream.settings import TABLE_SETTINGS, Settings
from r2stream.store.checkpoint import Arrivals, Health
from r2stream.store.database import Database, StatePath
from r2stream.text.options import check_names, parsed

if TYPE_CHECKING:
    from r2stream.alerts.watch import Watch


_MAX_PENDING_STATES = 100_000
_MAX_PENDING_RECORDS = 500_000
_RATE_WINDOW_S = 10.0
# Judging alerts may take this share of the time, however many segments there are.
_MAX_JUDGING_SHARE = 0.15
# A warning that comes and goes is logged again only after this long away.
_REPEAT_S = 3600.0


class Job:
    """It shares nothing with other jobs but the pool. One thread at a time may call it."""

    def __init__(
        self,
        settings: Settings,
        database: Database | None = None,
        *,
        live: bool = False,
        browsable: bool = False,
        clock: Clock | None = None,
        reword: Callable[[str], str] = str,
    ) -> None:
        """Without a database it makes one finite pass. `live` gives a topic's default window.

        Unless `browsable`, nothing is kept just for queries. `reword` is applied to what it logs.
        """
        self.database, self.clock, self._reword = database, clock or Clock(), reword
        with database.transaction() if database else nullcontext():
            self.reducer, self.engine = open_parts(settings, database, live=live, browsable=browsable)
            self.settings, self.checkpoint = self.reducer.settings, self.engine.checkpoint
            self.take_steps(self.reducer.resume())
        self.watch: Watch | None = None
        self._doubts = Doubts(self.checkpoint)
        # Of this run.
        self._has_finished = False
        self.records = self._committed_records = 0
        self._last_row_us: dict[str, int] = {}
        self._read_counts: deque[tuple[float, int]] = deque()
        self._said_until_s: dict[str, float] = {}
        self._judge_at_s = -math.inf
        slides = self.settings.axis.is_time and self.settings.steps_per_window > 1
        self._pace = CorrectionPace((slides and self.settings.duration_us("window")) or 0)

    @classmethod
    @contextmanager
    def opened(cls, given: Mapping[str, Any], state: StatePath | None = None) -> Iterator[Job]:
        """From arguments in Python. Without a state it is for one table; with a state and a time it is live."""
        check_names(() if state else given, TABLE_SETTINGS)
        settings, live = Settings.of(**given), bool(state and given.get("time"))
        with closing(Database(state, write=True)) if state else nullcontext() as database:
            yield cls(settings, database, live=live, browsable=bool(state), reword=in_python_terms)

    def count(self, prepared: Prepared) -> Delta:
        delta = self.reducer.count(prepared, self.checkpoint.horizon, self.clock.now_us())
        self._apply(delta, prepared.fields.side, prepared.rows.batch.size)
        return delta

    def adopt(self, delta: Delta) -> None:
        """The whole work of a job that ran elsewhere."""
        adopted = self.reducer.adopt(delta, self.engine.used_segments, self.clock.now_us())
        self._apply(adopted, self.reducer.sides[0], delta.counts.read)

    def _apply(self, delta: Delta, side: str, records: int) -> None:
        self.engine.apply(delta)
        self.records += records
        if records:
            self._last_row_us[side] = now_us = self.clock.now_us()
            if (tally := delta.counts[side]).read:
                arrivals = self.checkpoint.arrivals.setdefault(side, Arrivals(now_us))
                arrivals.note(now_us, tally.read, tally.read - tally.usable)

    def take_steps(self, steps: Iterator[Delta]) -> None:
        """Inside a transaction. They may touch more rows than memory holds, and are stored whole or not at all."""
        has_spilled = False
        for delta in steps:
            self.engine.apply(delta)
            if self.reducer.is_full:
                has_spilled = True
                self._commit(self.reducer.spill())
        if has_spilled:
            self._commit(self.reducer.spill())

    def results(self, *, typed: bool = False) -> Results:
        return results_of(self.settings, self.reducer.segments, self.reducer.notes, typed=typed)

    def _commit(self, closing: Delta) -> None:
        self.engine.commit(closing, self.reducer.axis.pane_at(self.clock.now_us()))

    def commit(self) -> None:
        self._committed_records = self.records
        self._commit(self.reducer.settle())

    def turn(self, turn: Turn, delivery: Delivery) -> None:
        """The order is fixed: commit, send the due windows, and let the next commit record that they went.

        A crash at any point then counts each row once, and at worst sends a window twice. Panes are pruned only
        after their windows have gone, and alerts are stored before they are sent.
        """
        inflow, now_us = turn.inflow or Inflow(), self.clock.now_us()
        troubles = {**inflow.troubles, **self.reducer.troubles(now_us), **self.checkpoint.doubts}
        inflow = inflow._replace(troubles=troubles, last_row_us=self._last_row_us)
        warnings = self.warn(inflow)
        if turn.inflow:
            self.checkpoint.health = self._health(inflow, warnings, delivery.trouble)
        if self.database or turn.is_final:
            self.commit()
        while self.reducer.has_chores and (inflow.has_ended or not turn.inflow):  # No later turn may come.
            self.commit()
        if self._send(turn, delivery) and turn.is_thorough and self.may_prune:
            self.engine.prune(self.reducer.prunable())
        if turn.is_thorough and (self.watch or self.checkpoint.alerts.rules):
            self._judge(inflow, delivery.trouble)

    def _send(self, turn: Turn, delivery: Delivery) -> bool:
        """Returns whether nothing that was due is left."""
        now_s, corrected = self.clock.steady_s(), self.engine.corrected
        may_hold = turn.inflow and turn.inflow.continuous and not turn.inflow.has_ended
        turn = turn._replace(holds_corrections=bool(may_hold) and self._pace.must_wait(now_s, self.records))
        is_sent = delivery.send(self.engine, self.results(typed=delivery.is_typed), turn)
        self._pace.note_sent(self.engine.corrected - corrected, now_s, self.records)
        return is_sent and not turn.holds_corrections

    def _judge(self, inflow: Inflow, output_trouble: str | None) -> None:
        assert self.database
        if self.clock.steady_s() < self._judge_at_s and not inflow.has_ended:
            return
        now_us, busy_from = self.clock.now_us(), self.clock.busy_s()
        ledger = self.watch.ledger if self.watch else Ledger(self.checkpoint.alerts, [])
        if self.watch:
            with self.database.transaction():
                history = History(self.database, self.reducer.segments)
                self.checkpoint.alerts = self.watch.check(history, now_us, inflow, output_trouble)
        else:  # An earlier run had alerts, and the state must not go on saying so.
            ledger.now_us = now_us
            self.checkpoint.alerts = ledger.settle([])
        self.engine.save()
        ledger.send()
        if self.watch and inflow.continuous:
            self._doubts.note_alerted(self.clock.steady_s())
        self._judge_at_s = self.clock.steady_s() + (self.clock.busy_s() - busy_from) / _MAX_JUDGING_SHARE

    @property
    def may_prune(self) -> bool:
        return self.reducer.prunable() > self.checkpoint.horizon

    def warn(self, inflow: Inflow) -> dict[str, str]:
        """Logs what is newly amiss, and returns all that is."""
        warnings = dict(inflow.troubles) | self.reducer.warnings(self.checkpoint.counts, inflow)
        warnings |= {"unusable": inflow.doubt} if inflow.doubt else {}
        now_s = self.clock.steady_s()
        said = {**warnings, **inflow.notices}
        for name in sorted(said.keys() - {"unusable"}):
            if name not in self._said_until_s:
                log.warning("%s", self._reword(said[name]))
            # What only a last look shows would be said again at each query.
            until_s = math.inf if inflow.has_ended else now_s + _REPEAT_S * (name not in inflow.troubles)
            self._said_until_s[name] = max(until_s, self._said_until_s.get(name, 0.0))
        self._said_until_s = {name: at_s for name, at_s in self._said_until_s.items() if at_s >= now_s}
        return warnings

    def _health(self, inflow: Inflow, warnings: dict[str, str], output_trouble: str | None) -> Health:
        now_s = self.clock.steady_s()
        self._read_counts.append((now_s, self.records))
        while len(self._read_counts) > 2 and self._read_counts[1][0] < now_s - _RATE_WINDOW_S:
            self._read_counts.popleft()
        then_s, records = self._read_counts[0]
        rate = (self.records - records) / max(now_s - then_s, 1.0)
        warnings = warnings | ({"output": output_trouble} if output_trouble else {})
        now_us, unread, notices = self.clock.now_us(), len(inflow.troubles), dict(inflow.notices)
        return Health(now_us, rate, inflow.lag_records, unread, warnings, inflow.continuous, notices)

    @contextmanager
    def feeds(self, sources: Sequence[Source], labels: Sequence[Source] = ()) -> Iterator[Feeds]:
        """They are read ahead from the stored positions, until the block ends."""
        if bool(labels) != bool(self.settings.id):
            raise InputError(
                "--labels and --id go together: --id names the field that a label shares with its prediction"
            )
        if labels and not self.settings.max_delay and any(each.continuous for each in (*sources, *labels)):
            raise InputError(
                "a continuous join needs --max-delay, such as 14d, to know how long to keep rows"
            )
        sides = zip(self.reducer.sides, (sources, labels), strict=False)
        counts, home = self.checkpoint.counts, self.database.folder if self.database else None
        each = [Feed(self.reducer, side, one, counts, home) for side, own in sides for one in own]
        positions = self.engine.positions() if self.database and self.database.is_durable else None
        with closing(Feeds(self.reducer, self.clock, each, positions)) as feeds:
            yield feeds

    def run(
        self, feeds: Feeds, delivery: Delivery, guard: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> Iterator[Turn]:
        """Read until the feeds end, and yield each turn once it is taken. `guard` is held while anything changes."""

        def take_turn(*, is_thorough: bool) -> Turn:
            with guard():
                self.turn(turn := Turn(is_thorough, feeds.inflow()), delivery)
            if self.database:
                feeds.committed()
            return turn

        schedule = Schedule(self.clock)
        while not feeds.have_ended:
            if feed := feeds.next_ready(schedule.patience_s):
                batches = self.reducer.refreshed(feed.take())
                if any(prepared.is_crowded for prepared in batches) and self.may_prune:
                    self._pace.forgive()
                    yield take_turn(is_thorough=True)  # It prunes, which may free segments.
                with guard():
                    deltas = self._count_piece(feed, batches, feeds)
                self._see_rejects(feed, deltas, delivery)
                schedule.has_changes |= bool(batches or feed.last.positions)
                del batches, deltas  # They may be large, and the last for long.
            schedule.has_changes |= self.reducer.has_chores
            is_full = self._is_full(feeds)
            has_begun = self.engine.has_begun(self.reducer.axis.pane_at(self.clock.now_us()))
            # A finite run that is in doubt may yet be refused, and must then have left no trace.
            is_in_doubt = any(each.look.is_in_doubt and not each.source.continuous for each in feeds)
            is_in_doubt |= not self.records and any(each.may_be_refused for each in feeds)
            if (is_full or schedule.is_due(has_begun=has_begun)) and not (is_in_doubt or feeds.have_ended):
                with schedule.turn(feeds.inflow(), is_forced=is_full) as is_thorough:
                    yield take_turn(is_thorough=is_thorough)
        for feed in feeds:
            if feed.look.is_in_doubt and not (self.watch and feeds.was_stopped):
                raise feed.look.error()
        yield take_turn(is_thorough=True)
        if self.database:
            with guard():
                self.commit()  # Records that the last windows went.
        self._has_finished = not (feeds.was_stopped or feeds.inflow().continuous)

    def fail_with_doubts(self) -> None:
        """Call it once the results are safely written. A run that ends by itself has no surer way to tell."""
        if self._has_finished and (doubts := self._doubts.take()):
            self.commit()
            raise InputError("\n".join(doubts))

    def _count_piece(self, feed: Feed, batches: list[Prepared], feeds: Feeds) -> list[tuple[Prepared, Delta]]:
        may_overflow = any(each.source.continuous for each in feeds)
        batches = self.reducer.make_room(batches, self.engine.used_segments, may_overflow=may_overflow)
        deltas = [(prepared, self.count(prepared)) for prepared in batches]
        if batches:
            self.reducer.hear(feed.side, feed.source)
        self.engine.apply(Delta(positions=feed.advance()))
        self._doubts.add(feed.named(feed.last.doubts))
        if self.database and feed.last.replaced:
            with self.database.transaction():
                self.take_steps(self.reducer.replace(feed.side, feed.last.replaced))
        feeds.note_backlog(feed.side)
        return deltas

    def _see_rejects(self, feed: Feed, deltas: list[tuple[Prepared, Delta]], delivery: Delivery) -> None:
        is_patient = bool(self.watch) and feed.source.continuous
        for prepared, delta in deltas:
            delivery.reject(delta.rejects)
            feed.look.see(prepared.rows, delta.rejects, continuous=feed.is_stream, is_patient=is_patient)

    def _is_full(self, feeds: Feeds) -> bool:
        """Only a commit frees pending states and lets kept rows expire, and files come faster than the clock's pace."""
        if self.database is None:
            return False
        if self.reducer.is_full or self.reducer.has_put_off_chores:
            return True
        if len(self.engine.panes) > _MAX_PENDING_STATES:
            return True
        return (
            self.records - self._committed_records > _MAX_PENDING_RECORDS
            and self.reducer.has_rows_due
            and any(feed.last.floor_us is not None for feed in feeds)
        )

    @contextmanager
    def watching(self, given: Mapping[str, Any], connector_options: Mapping[str, Any]) -> Iterator[None]:
        """Turns alerts on, if any of the `given` options asks for one. At its end, a finite run tells its doubts."""
        options = AlertOptions(**parsed(AlertOptions, given))
        with ExitStack() as stack:
            if options.are_on:
                from r2stream.alerts.couriers import open_courier
                from r2stream.alerts.watch import Watch

                couriers = [
                    stack.enter_context(open_courier(url, connector_options)) for url in options.alert_to
                ]
                self.watch = Watch(self.settings, self.checkpoint, couriers, options)
            yield
            if self.watch:
                self.checkpoint.alerts = self.watch.ledger.close()
                self.commit()
        self.fail_with_doubts()
