"""Random lives of a table, against an oracle that knows which row is which.

After each run the state is right, or the run has failed with a trouble. An ordinary life must have none.
"""

import random
from datetime import UTC, datetime, timedelta

import pytest

from r2stream import Monitor
from r2stream.errors import ConnectorError
from r2stream_connectors.sql import polling
from tests.support.oracle import assert_windows, windows_of
from tests.support.polled import SETTINGS, windows_in

pytestmark = pytest.mark.slow
SEEDS = range(2)
TABLE = """DROP TABLE IF EXISTS life; CREATE TABLE life (
    id int {}, model text, ts bigint, y_true float8, y_pred float8, note int, stamp timestamptz)"""
SHORT_TAIL = 30


class Life:
    """Values repeat, so they do not tell rows apart. `rows` is the table, by each row's true identity."""

    def __init__(self, seed, sessions, *, is_join, cursor_moves):
        self.rng, (self.sql, self.late_sql) = random.Random(seed), sessions
        self.is_join, self.cursor_moves = is_join, cursor_moves
        self.clock, self.rows, self.last_id = datetime(2020, 1, 1, tzinfo=UTC), {}, 0
        # As each row last stood when a run looked.
        self.seen, self.uncommitted = {}, {}
        # How many of the newest rows a disturbance may pick from.
        self.reach = len

    def stamp(self):
        self.clock += timedelta(minutes=self.rng.choice([0, 1, 60]))
        return str(self.clock)

    def drawn(self, *names):
        choices = {"model": "ab", "ts": range(1700000000, 1700000900, 100), "note": range(99)}
        return {name: self.rng.choice(choices.get(name, range(1, 9))) for name in names}

    def add(self, sql, count, **given):
        rows = {}
        for _ in range(count):
            self.last_id += 2
            row = {"id": self.last_id, "stamp": self.stamp(), **self.drawn("model", "ts", "y_true", "y_pred")}
            row |= {"y_true": None} if self.is_join and self.rng.random() < 0.3 else {}
            rows[self.last_id] = row | given
        values = ", ".join(repr(tuple(row.values())).replace("None", "NULL") for row in rows.values())
        sql(f"INSERT INTO life ({', '.join(row)}) VALUES {values}")
        return rows

    def update(self, who, **values):
        values |= {"stamp": self.stamp()} if self.cursor_moves else {}
        self.rows[who] = self.rows[who] | values
        changes = ", ".join(f"{name} = {value!r}" for name, value in values.items()).replace("None", "NULL")
        self.sql(f"UPDATE life SET {changes} WHERE id = {self.rows[who]['id']}")

    def remove(self, *whom):
        self.sql(f"DELETE FROM life WHERE id IN ({', '.join(str(self.rows.pop(who)['id']) for who in whom)})")

    def by_age(self):
        return sorted(self.rows, key=lambda who: (self.rows[who]["stamp"], self.rows[who]["id"]))

    def victim(self):
        counted = [who for who in self.by_age() if who in self.seen]
        return self.rng.choice(counted[-self.reach(counted) :])

    def insert(self):
        self.rows |= self.add(self.sql, self.rng.randint(1, 30))

    def commit_late(self):
        self.late_sql("COMMIT; BEGIN" if self.uncommitted else "BEGIN")
        self.rows |= self.uncommitted
        self.uncommitted = self.add(self.late_sql, 2)

    def retain(self):
        """Roughly the oldest, as when retention goes by another column."""
        self.remove(*self.rng.sample(self.by_age()[:6], 5))

    def annotate(self):
        self.update(self.rng.choice(list(self.rows)), **self.drawn("note"))

    def label(self):
        for who in self.rng.sample(list(self.rows), 5):
            self.update(who, y_true=self.rng.choice([None, *range(1, 9)]))

    def edit(self):
        names = self.rng.sample(["model", "ts", "y_true", "y_pred"], self.rng.randint(1, 4))
        self.update(self.victim(), **self.drawn(*names))

    def delete(self):
        self.remove(self.victim())

    def backfill(self):
        beside = self.rows[self.victim()]
        if all(row["id"] != beside["id"] + 1 for row in (*self.rows.values(), *self.seen.values())):
            self.rows |= self.add(self.sql, 1, id=beside["id"] + 1, stamp=beside["stamp"])
        return beside

    def replace(self):
        self.remove(
            next(who for beside in [self.backfill()] for who in self.rows if self.rows[who] is beside)
        )

    def disturb(self):
        before = dict(self.rows)
        self.rng.choice([self.edit, self.edit, self.delete, self.backfill, self.replace])()
        for who in before.keys() - self.rows.keys() if self.is_join else ():
            self.seen[who] = self.seen[who] | {"y_true": None}

    def step(self):
        steps = [self.insert, self.commit_late, self.retain, *[self.label] * self.is_join]
        # Without a join, a cursor that moves is no ordinary thing.
        steps += [self.annotate] * (self.is_join or not self.cursor_moves)
        for step in self.rng.sample(steps, 3):
            step()

    def check(self, state):
        self.seen |= self.rows
        windows, labelled = windows_in(state), [row for row in self.seen.values() if row["y_true"]]
        assert_windows([each for each in windows if each["n"]], windows_of(labelled, 300, 300))
        assert not self.is_join or sum(each["predictions"] for each in windows) == len(self.seen)


def run(db, state, cursor, *, is_join):
    join = {"id": "id", "label_rewrites": "replace"} if is_join else {}
    options = {"query": "SELECT * FROM life", "cursor": cursor, "label_cursor": cursor, "cursor_slack": "1ms"}
    with Monitor(state=state, **SETTINGS, **join) as monitor:
        list(monitor.consume(*[db.url] * (1 + is_join), **options))


@pytest.mark.parametrize("has_ledger", [False, True], ids=["tail", "ledger"])
@pytest.mark.parametrize("has_key", [False, True], ids=["no key", "key"])
@pytest.mark.parametrize("is_join", [False, True], ids=["rows", "join"])
def test_a_state_is_right_or_in_trouble(db, tmp_path, monkeypatch, is_join, has_key, has_ledger):
    monkeypatch.setattr(polling, "_FREE_AUDIT_S", 3600)
    monkeypatch.setattr(polling, "WILD_ROWS", 2)
    for name in ("TAIL_ROWS", "JOIN_TAIL_ROWS") if has_ledger else ():
        monkeypatch.setattr(polling, name, SHORT_TAIL)
    for seed in SEEDS:
        cursor, cursor_moves = [("stamp", True), ("id", False), ("stamp", False)][(seed + has_key) % 3]
        state = tmp_path / f"{seed}.db"
        with db.session() as sql, db.session() as late_sql:
            sql(TABLE.format("PRIMARY KEY" * has_key))
            life = Life(
                f"{seed}{is_join}{has_key}{has_ledger}",
                (sql, late_sql),
                is_join=is_join,
                cursor_moves=cursor_moves,
            )
            # The two limits in docs/sql.md: old rows that go are retention, and a join tracks rows only in its tail.
            if is_join and has_ledger:
                life.reach = lambda _: SHORT_TAIL // 2
            elif is_join or has_ledger or not has_key:
                life.reach = lambda rows: len(rows) * 3 // 4
            life.rows |= life.add(sql, 200)
            for turn in range(10):
                if turn > 3:
                    life.step()
                if is_disturbed := turn > 5:
                    life.disturb()
                try:
                    run(db, state, cursor, is_join=is_join)
                except ConnectorError:
                    assert is_disturbed and not (is_join and has_key), f"seed {seed}"
                    break
                life.check(state)
