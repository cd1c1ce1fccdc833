"""The parts that need no server."""

from collections import Counter

import numpy as np
import pytest

from r2stream import InputError
from r2stream.errors import without_secrets
from r2stream_connectors.sql.address import parse_address
from r2stream_connectors.sql.tail import Bag, Prints, Tail, zeros


def contents(bag):
    return +Counter(dict(zip(bag.keys.tolist(), bag.counts.tolist(), strict=True)))


def test_a_tail_keeps_in_step_with_a_list_through_its_stored_form():
    rng, rows, stored = np.random.default_rng(0), [], {}
    for turn in range(150):
        tail = Tail({number: list(map(bytes, part)) for number, part in stored.items() if part})
        cursors = turn + rng.integers(-20, 5, rng.choice([0, 3, 300]))
        hashes = 10 * cursors + rng.integers(0, 10, len(cursors))
        tail.add(Prints(cursors, hashes, 8 * hashes, np.stack([cursors, hashes], 1)))
        rows += zip(cursors.tolist(), hashes.tolist(), strict=True)
        gone = 10 * turn + rng.integers(-50, 0, 5)
        tail.strike(None, Bag.of([gone]), forget=True)
        tail.drop_below(turn - 15)
        left = Counter(rows) - Counter((each // 10, each) for each in gone.tolist())
        rows = sorted(row for row in left.elements() if row[0] >= turn - 15)
        assert contents(tail.hashes(turn - 5)) == Counter(each for cursor, each in rows if cursor >= turn - 5)
        kept = Prints.joined(tail.present_below(1000))
        assert sorted(map(tuple, kept.ids.tolist())) == rows and (kept.keys == 8 * kept.hashes).all()
        below = [cursor for cursor, _ in rows if cursor <= turn]
        assert tail.highest(turn, skip=7) == (below[-8] if len(below) > 7 else None)
        stored |= tail.take_unsaved()


def test_a_trickle_makes_few_parts_and_few_writes():
    tail, stored, written = Tail({}), {}, 0
    for row in np.arange(2000).reshape(-1, 1):
        tail.add(Prints(row, row, row, zeros(1, 2)))
        stored |= (unsaved := tail.take_unsaved())
        written += sum(len(part[2]) // 8 for part in unsaved.values() if part)
    assert sum(map(bool, stored.values())) < 12 and written < 12 * 2000


def test_a_row_that_is_kept_when_it_goes_is_struck_once_each_time():
    tail, rows = Tail({}), np.arange(10)
    tail.add(Prints(rows, rows, 8 * rows, zeros(10, 2)))
    for missing, struck in (([3, 4], [3, 4]), ([3, 4], []), ([4], []), ([3, 4], [3])):
        assert tail.strike(2, Bag.of([np.array(missing)]), forget=False).hashes.tolist() == struck
        assert Prints.joined(tail.present_below(9)).hashes.tolist() == sorted({*range(9)} - {*missing})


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
