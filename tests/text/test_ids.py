"""Ids match by value, and distinct ids never do."""

import gzip
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from r2stream import Monitor
from r2stream.text.ids import read_ids
from tests.support.command import ROOT
from tests.support.oracle import assert_r2, exact_r2
from tests.support.spelt_ids import CASES, SETTINGS, START_S, row

MIDNIGHT_NS = int(datetime(2026, 3, 1, tzinfo=UTC).timestamp()) * 10**9
TOKEN = uuid.UUID(int=10**30)


def typed(value, kind):
    return pa.array([value], kind)


def utc(*fields):
    return datetime(*fields, tzinfo=UTC)


# Each list is one id, and no two lists are.
NUMBERS = [
    [7, "7", 7.0, "7.0", "7.000", Decimal("7.000"), typed(7, pa.float32()), typed(7, pa.uint8()), b"7.0"],
    [-7, "-7.0", Decimal("-7.0")],
    [0, "0", "0.0", "-0.0", -0.0, typed(Decimal(0), pa.decimal128(38, 18))],
    [70, "70.0", Decimal("70"), Decimal("70.00"), typed(Decimal("7E1"), pa.decimal128(5, -1))],
    [1.1, "1.1", Decimal("1.1"), "1.1e+00"],
    ["1.10", Decimal("1.10")],
    [1.2e16, "1.2e+16", "1.2E16", 12 * 10**15],
    [1.2345678901234566e17, "1.2345678901234566e+17", 123456789012345664],
    [1e22, "1e+22", str(10**22)],
    [1e-5, "1e-05", "0.00001"],
    [-1e-7, "-1e-07", Decimal("-1.0E-7")],
    ["1.00000000000000000001e+00"],
    [typed(3600, pa.duration("s")), typed(3600 * 10**9, pa.duration("ns"))],
    [typed(3600, pa.duration("ms"))],
    [pa.array(pd.period_range("2026-03", periods=1, freq="M")), "2026-03"],
    [12_000, "12000.0"],
    [2**53, f"{2**53}.0", float(2**53)],
    [2**53 + 1, f"{2**53 + 1}.0", Decimal(f"{2**53 + 1}.000")],
    [str(10**30 + 1), f"{10**30 + 1}.0", Decimal(10**30 + 1)],
    [str(TOKEN), typed(TOKEN.bytes, pa.uuid())],
    *([text] for text in ["007", "007.0", "07", "1e0", "1.100", "12e3", "12E3", "7.", ".0", "-.0", "+7"]),
    *([text] for text in ["7.0.0", "v7.0", "v7", "1.1.0", " 7", "000", b"\xff\xfe\xfd\xfc-01-01"]),
]
TIMES = [
    [
        date(2026, 3, 1),
        typed(date(2026, 3, 1), pa.date64()),
        *(typed(datetime(2026, 3, 1), pa.timestamp(unit)) for unit in ("s", "ms", "us", "ns")),
        typed(MIDNIGHT_NS, pa.timestamp("ns", "Asia/Kathmandu")),
        *["2026-03-01", "2026-03-01T00:00", "2026-03-01 00:00:00.000", "2026-03-01T00:00:00Z"],
        *["2026-03-01T01:00:00+01:00", "2026-02-28 19:00:00-0500", "2026-03-01 00:00:00 UTC"],
        *["20260301T000000Z", "20260301T010000+0100", "2026-02-28 19:00-05:00"],
        pa.array(pd.period_range("2026-03-01", periods=1, freq="D")),
    ],
    [typed(MIDNIGHT_NS + 1, pa.timestamp("ns")), "2026-03-01T02:00:00.000000001+02"],
    [typed(MIDNIGHT_NS + 100, pa.timestamp("ns", "UTC")), "2026-03-01T00:00:00.0000001Z"],
    [datetime(2026, 3, 1, 0, 0, 10), "2026-03-01T00:00:10.0"],
    [datetime(1969, 12, 31, 23, 59, 59, 500_000), "1969-12-31T23:59:59.5Z"],
    [date(9999, 12, 31), "9999-12-31"],
    *([text] for text in ["20260301", "2026-03-01-1", "2026-03-01 1", "2026-02-30", "2026-02-31"]),
    *([text] for text in ["2016-12-31T23:59:60Z", "2016-12-31T23:59:59Z", "1970-01-01", "abcd-ef-gh"]),
    ["2026-03-01T00:00:00.0000000001"],
]
IN_BERLIN = [
    [date(2026, 3, 1), datetime(2026, 3, 1), utc(2026, 2, 28, 23), "2026-03-01T00:00:00+01:00"],
    [utc(2026, 3, 1), "2026-03-01 01:00"],
    # The clock skips from 02:00 to 03:00, and in October shows that hour twice.
    ["2026-03-29 02:15"],
    ["2026-03-29 02:30"],
    ["2026-03-29 03:00", utc(2026, 3, 29, 1)],
    ["2026-10-25 02:00", utc(2026, 10, 25, 0), "2026-10-25T02:00+02:00"],
    [utc(2026, 10, 25, 1), "2026-10-25T02:00+01:00"],
    ["2026-10-25 01:00"],
]


def prints_of(column, timezone):
    return list(map(tuple, read_ids({"id": column}, None, timezone).prints.tolist()))


@pytest.mark.parametrize(("groups", "timezone"), [(NUMBERS + TIMES, "UTC"), (IN_BERLIN, "Europe/Berlin")])
def test_one_value_is_one_id_and_no_two_are(groups, timezone):
    seen, texts = {}, {}
    for group in groups:
        columns = [each if isinstance(each, pa.Array) else pa.array([each]) for each in group]
        found = [prints_of(column, timezone)[0] for column in columns]
        assert found == found[:1] * len(group), group
        assert seen.setdefault(found[0], group) is group
        texts |= {each: found[0] for each in group if isinstance(each, str)}
    # Its neighbours, and how its column is laid out, make no difference.
    column = pa.array(["skipped", *texts, *texts])[1:]
    for layout in (column, column.cast(pa.string_view()), column.dictionary_encode()):
        assert prints_of(layout, timezone) == [*texts.values()] * 2


def test_fields_and_list_positions_match_by_value_too():
    with Monitor(id=["day", "shop"]) as monitor:
        monitor.add_predictions({"day": [datetime(2026, 3, 1)], "shop": [7], "y_pred": [[1.0, 2.0]]})
        changed = monitor.add_labels({"day": ["2026-03-01"], "shop": ["7.0"], "y_true": [[1.0, 3.0]]})
        assert changed["r2"].to_pylist() == [0.5]
        assert (
            len(monitor.add_labels({"day": pa.nulls(1, pa.timestamp("s")), "shop": [7], "y_true": [1]})) == 0
        )


@pytest.fixture
def released(state):
    state.write_bytes(gzip.decompress((ROOT / "tests/stored/1/spelt_ids.db.gz").read_bytes()))
    return state


def test_rows_that_wait_under_their_old_spelling_still_pair(released):
    with Monitor(state=released, **SETTINGS) as monitor:
        for case in CASES:
            monitor.add_predictions(row(case, 1))
            monitor.add_labels(row(case, 1))
    with Monitor(state=released, **SETTINGS) as monitor:
        for case in CASES:
            monitor.add_labels(row(case, 2))
            monitor.add_predictions(row(case, 4))
            monitor.add_labels(row(case, 3) | {"y_true": [35.0]})
        # Both of its rows were there, under two spellings.
        monitor.add_labels(row("mixed", 1, "text"))
        results = {result["case"]: result for result in monitor.query("1h").to_pylist()}
        counts = monitor.counts
    assert results.pop("mixed")["n"] == 1
    for case in CASES:
        assert (results[case]["n"], results[case]["predictions"]) == (4, 4)
        assert_r2(results[case]["r2"], exact_r2([(10, 11), (20, 22), (35, 30), (40, 41)]))
    assert counts["predictions.waiting"] == counts["labels.waiting"] == 0
    assert counts["predictions.duplicates"] == counts["labels.corrections"] == len(CASES)


def test_a_respelt_row_meets_every_spelling_after_a_restart(released):
    with Monitor(state=released, **SETTINGS) as monitor:
        monitor.add_predictions(row("text", 1))
    with Monitor(state=released, **SETTINGS) as monitor:
        assert monitor.add_labels(row("text", 1, "plain"))["n"].to_pylist() == [2]
        ids = np.arange(100, 110)
        later = {"id": ids, "shop": ids, "case": ids, "ts": ids * 0 + START_S + 10**6, "y_pred": ids}
        monitor.add_predictions(later)
        monitor.add_labels(later | {"y_true": ids})
        # Only labels are left of the old rows, since they came by the clock of the day.
        assert monitor.counts["predictions.expired"] == 2 * len(CASES)
