"""The parts that need no server."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from r2stream import InputError
from r2stream.io import without_secrets
from r2stream_connectors.sql.address import parse_address
from r2stream_connectors.sql.tail import Bag, Prints, Tail, row_hashes


def contents(bag):
    return +Counter(dict(zip(bag.keys.tolist(), bag.counts.tolist(), strict=True)))


def test_a_tail_keeps_in_step_with_a_list_through_its_stored_form():
    rng, rows, stored = np.random.default_rng(0), [], {}
    for turn in range(150):
        tail = Tail({number: list(map(bytes, part)) for number, part in stored.items() if part})
        cursors = turn + rng.integers(-20, 5, rng.choice([0, 3, 300]))
        hashes = 10 * cursors + rng.integers(0, 10, len(cursors))
        tail.add(Prints(cursors, hashes, np.stack([cursors, hashes], 1)))
        rows += zip(cursors.tolist(), hashes.tolist(), strict=True)
        gone = 10 * turn + rng.integers(-50, 0, 5)
        tail.remove(Bag.of([gone]))
        tail.drop_below(turn - 15)
        left = Counter(rows) - Counter((each // 10, each) for each in gone.tolist())
        rows = sorted(row for row in left.elements() if row[0] >= turn - 15)
        assert contents(tail.hashes(turn - 5)) == Counter(each for cursor, each in rows if cursor >= turn - 5)
        assert sorted(map(tuple, Prints.joined(tail.rows()).traits.tolist())) == rows
        below = [cursor for cursor, _ in rows if cursor <= turn]
        assert tail.highest(turn, skip=7) == (below[-8] if len(below) > 7 else None)
        stored |= tail.take_unsaved()


def test_a_trickle_makes_few_parts_and_few_writes():
    tail, stored, written = Tail({}), {}, 0
    for row in np.arange(2000).reshape(-1, 1):
        tail.add(Prints(row, row, np.zeros((1, 2), np.int64)))
        stored |= (unsaved := tail.take_unsaved())
        written += sum(len(part[2]) // 8 for part in unsaved.values() if part)
    assert sum(map(bool, stored.values())) < 12 and written < 12 * 2000


def test_rows_hash_alike_only_if_they_are_alike():
    values = [None, 0, 1]
    rows = [
        (a, b, text, flag)
        for a in values
        for b in values
        for text in (None, "", "a" * 20)
        for flag in (None, True)
    ]
    types = (pa.float64(), pa.timestamp("us"), pa.string(), pa.bool_())
    columns = [
        pa.array(column * 2, kind) for column, kind in zip(zip(*rows, strict=True), types, strict=True)
    ]
    hashes = row_hashes(columns).tolist()
    assert len(set(hashes)) == len(rows)
    assert row_hashes(column[len(rows) + 1 :] for column in columns).tolist() == hashes[1 : len(rows)]


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("postgres://ann:Qx@Qx?a=Qx#Qx@db:5432/shop", "postgresql://db:5432/shop"),
        ("postgresql://[::1]:5,b:6/shop?user=ann@corp&password=Qx:Qx@Qx", "postgresql://[::1]:5,b:6/shop"),
        ("postgresql:///shop?sslpassword=Qx&host=/run/pg", "postgresql:///shop?host=/run/pg"),
        ("postgresql://db:5?password=Qx@Qx", "postgresql://db:5"),
        ("postgresql://ann:Qx/Qx@db/shop", None),
        ("postgresql://ann:12/Qx?Qx=Qx@db/shop", None),
        ("postgresql://db/shop?password=Qx&Qx", None),
    ],
)
def test_an_address_is_named_without_its_secrets(url, name):
    if name:
        assert parse_address(url).name == name
        assert "Qx" not in repr(parse_address(url)) + without_secrets(url)
    else:
        with pytest.raises(InputError, match="PGPASSWORD") as refusal:
            parse_address(url)
        assert "Qx" not in str(refusal.value)
