"""Small files that go as one batch give what they would one by one."""

import json

import pyarrow.parquet as pq
import pytest

from r2stream import InputError, Monitor
from r2stream_connectors.files import bundles
from tests.support.folders import Follower, csv, jsonl, table
from tests.support.oracle import assert_r2, exact_r2

FILES = 40


@pytest.fixture
def sizes(monkeypatch):
    """Of the bundles that were made."""
    made, bundle = [], bundles._bundle

    def noting(members, reader):
        found = bundle(members, reader)
        made.extend([len(members)] * bool(found))
        return found

    monkeypatch.setattr(bundles, "_bundle", noting)
    return made


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_each_file_of_a_bundle_is_known_afterwards(tmp_path, sizes, suffix):
    def write(name, numbers):
        if suffix == "parquet":
            pq.write_table(table(numbers), tmp_path / f"{name}.parquet")
        else:
            (tmp_path / f"{name}.{suffix}").write_bytes((csv if suffix == "csv" else jsonl)(numbers))

    for number in range(FILES):
        write(number, range(10 * number, 10 * number + 10))
    write("20-copy", range(30, 40))
    follower = Follower(tmp_path, follow=False)
    assert follower.look() == list(range(10 * FILES)) and sum(sizes) == FILES and len(sizes) == 2
    write("again", range(70, 80))
    write(3, range(1000, 1010))
    assert follower.look() == [*range(10 * FILES), *range(1000, 1010)]
    write(5, range(59, 49, -1))
    with pytest.raises(InputError, match=f"5.{suffix} was rewritten"):
        follower.look()


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        ("13/02/2026,1.5,2", "02/13/2026,4.5,4"),
        ("2026-02-13,1.5,2", '2026-02-13,"4,5",4'),
        ("2026-02-13,1.5,2", "1770940800,4.5,4"),
    ],
)
def test_a_file_keeps_its_own_spelling(tmp_path, usual, odd):
    for number in range(FILES):
        (tmp_path / f"{number}.csv").write_text(
            f"ts,y_true,y_pred,n\n{odd if number == 9 else usual},{number}\n"
        )
    with Monitor(time="ts", window="1d") as monitor:
        *_, result = [row for changed in monitor.consume(str(tmp_path)) for row in changed.to_pylist()]
    assert result["n"] == FILES
    assert_r2(result["r2"], exact_r2([(1.5, 2)] * (FILES - 1) + [(4.5, 4)]))


def test_a_record_keeps_its_place(tmp_path):
    for number in range(FILES):
        odd = {"ts": 1_700_000_040, "y_true": None, "y_pred": number}
        (tmp_path / f"{number}.jsonl").write_bytes(
            jsonl(range(9 * number, 9 * number + number % 3 + 1)) + json.dumps(odd).encode() + b"\n"
        )
    follower = Follower(tmp_path, follow=False)
    (prepared,) = [each for piece in follower._start() for each in piece.prepared]
    (skipped,) = prepared.skipped
    assert [(each.place, json.loads(each.record)["y_pred"]) for each in skipped.spell_out()] == [
        (f"{tmp_path}/{number}.jsonl line {number % 3 + 2}", number) for number in range(FILES)
    ]
