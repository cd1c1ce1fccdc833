"""Random commits, against an oracle that knows each row by an id that the run does not read."""

import itertools
import random

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from r2stream_connectors.delta import follower as following
from tests.support.folders import Follower
from tests.support.oracle import START_S

DAY_S, KEPT_DAYS, ROWS_A_DAY = 86_400, 4, 8
SCHEMA = pa.schema({"id": pa.int64(), "ts": pa.int64(), "y_true": pa.float64(), "y_pred": pa.float64()})


def pairs(rows):
    return sorted((y, p) for y, p in rows if y is not None and y == y)


class World:
    def __init__(self, path, rng, *, has_dates_only, has_few_values):
        self.path, self.rng, self._ids, self.today = path, rng, itertools.count(), 0
        self._has_dates_only, self._has_few_values = has_dates_only, has_few_values
        self.rows = {}
        self.start_again()

    def start_again(self):
        """As a user does after a doubt: with a new state, and here with ordinary rows."""
        self.today += KEPT_DAYS
        rows = [row for age in range(KEPT_DAYS) for row in self.fresh(self.today - age)]
        self.first, self.retired = {}, set()
        self.write(rows, list(self.rows.values()), mode="overwrite")
        self.follower = Follower(self.path)
        self.follower.look()

    def value(self):
        return float(self.rng.randrange(3)) if self._has_few_values else self.rng.random()

    def fresh(self, day, count=ROWS_A_DAY):
        return [
            {
                "id": next(self._ids),
                "ts": START_S + day * DAY_S + (0 if self._has_dates_only else self.rng.randrange(DAY_S)),
                "y_true": None if number % 4 == 3 else self.value(),
                "y_pred": self.value(),
            }
            for number in range(count)
        ]

    def note(self, come=(), gone=()):
        for row in gone:
            del self.rows[row["id"]]
        for row in come:
            self.rows[row["id"]] = row
            if row["y_true"] is not None:
                self.first.setdefault(row["id"], (row["y_true"], row["y_pred"]))

    def write(self, come, gone=(), mode="append"):
        self.note(come, gone)
        rows = list(self.rows.values()) if mode == "overwrite" else come
        write_deltalake(self.path, pa.Table.from_pylist(rows, SCHEMA), mode=mode)

    def delete(self, rows):
        DeltaTable(self.path).delete(f"id IN {(-1, -2, *(row['id'] for row in rows))}")
        self.note(gone=rows)

    def merge(self, rows):
        merger = DeltaTable(self.path).merge(pa.Table.from_pylist(rows, SCHEMA), "t.id = s.id", "s", "t")
        merger.when_matched_update_all().when_not_matched_insert_all().execute()
        self.note(rows)

    def rewrite(self, gone, come):
        """In one commit, or in two that the run may see apart."""
        if self.rng.random() < 0.5:
            self.write(come, gone, mode="overwrite")
        else:
            self.delete(gone)
            self.follower.look()
            self.write(come)

    def of_day(self, day):
        return [row for row in self.rows.values() if (row["ts"] - START_S) // DAY_S == day]

    def of_any_day(self):
        return self.of_day(self.today - self.rng.randrange(KEPT_DAYS))

    def counted_row(self):
        return self.rng.choice([row for row in self.rows.values() if row["y_true"] is not None])

    def changed(self, row):
        names = self.rng.sample(["ts", "y_true", "y_pred"], self.rng.randint(1, 3))
        steps = {"ts": self.rng.choice([1, DAY_S, 9 * DAY_S]), "y_true": 0.5, "y_pred": 0.25}
        return row | {name: row[name] + steps[name] for name in names if row[name] is not None}

    # Ordinary life.

    def pass_a_day(self):
        old = self.of_day(self.today - KEPT_DAYS + 1)
        self.retired |= {row["id"] for row in old}
        self.today += 1
        self.rewrite(old, self.fresh(self.today))

    def append_late_rows(self):
        self.write(self.fresh(self.today - self.rng.randrange(KEPT_DAYS), 2))

    def compact(self):
        DeltaTable(self.path).optimize.compact()

    def rerun(self):
        rows = self.of_any_day()
        self.rewrite(rows, rows)

    def fill_in(self):
        rows = [row | {"y_true": self.value()} for row in self.of_any_day() if row["y_true"] is None]
        self.rng.choice([self.merge, self.refill])(rows + self.fresh(self.today, 1))

    def refill(self, rows):
        self.rewrite([self.rows[row["id"]] for row in rows if row["id"] in self.rows], rows)

    # What must be told, unless it leaves the scores right.

    def update(self):
        row = self.changed(self.counted_row())
        values = {name: repr(row[name]) for name in ("ts", "y_true", "y_pred")}
        DeltaTable(self.path).update(values, predicate=f"id = {row['id']}")
        self.note([row])

    def upsert(self):
        self.merge([*map(self.changed, self.of_any_day()), *self.fresh(self.today, 3)])

    def rerun_at_other_times(self):
        # With few values, the oldest day written again as a later one is just what a day's passing looks like.
        rows = self.of_day(self.today - self.rng.randrange(KEPT_DAYS - self._has_few_values))
        shift_s = self.rng.choice([1, 3600, 9 * DAY_S])
        self.rewrite(rows, [row | {"ts": row["ts"] + shift_s} for row in rows])

    def delete_recent_rows(self):
        self.delete(self.rng.sample(self.of_day(self.today), 3))

    def add_a_twin_of_a_deleted_row(self):
        rows = [row for row in self.of_any_day() if row["y_true"] is not None]
        self.rewrite(rows, [rows[0] | {"id": next(self._ids)}])

    def is_right(self):
        """Each row counts once, as it first stood. None has changed since, and only old ones have gone."""
        standing = {id_: (row["y_true"], row["y_pred"]) for id_, row in self.rows.items()}
        counted = pairs(zip(self.follower.counted, self.follower.predicted, strict=True))
        return counted == pairs(self.first.values()) and all(
            id_ in self.retired or standing.get(id_) == values for id_, values in self.first.items()
        )


ORDINARY = [World.pass_a_day, World.append_late_rows, World.compact, World.rerun, World.fill_in]
UNUSUAL = [
    World.update,
    World.upsert,
    World.rerun_at_other_times,
    World.delete_recent_rows,
    World.add_a_twin_of_a_deleted_row,
]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_the_counted_rows_are_right_or_in_doubt_and_ordinary_life_raises_none(tmp_path, monkeypatch, seed):
    def look_an_hour_later():
        with monkeypatch.context() as patch:
            patch.setattr(following, "RERUN_S", 0)
            world.follower.look(pieces=rng.choice([None, 0, 1]))
            world.follower.look()

    rng = random.Random(seed)
    world = World(tmp_path, rng, has_dates_only=seed % 2 == 1, has_few_values=seed % 4 > 1)
    for unusual in rng.sample(UNUSUAL, len(UNUSUAL)):
        for ordinary in rng.sample(ORDINARY, 3):
            ordinary(world)
            look_an_hour_later()
            assert world.is_right() and not world.follower.doubts, ordinary
        unusual(world)
        look_an_hour_later()
        assert world.is_right() or world.follower.doubts, unusual
        if unusual in (World.update, World.upsert):
            assert len(pairs(zip(world.follower.counted, world.follower.predicted, strict=True))) == len(
                world.first
            )
        world.start_again()
