"""On a topic, nothing in one message may cost another, or change how another is read."""

import json
import random
from datetime import date, time, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from r2stream import InputError
from r2stream.io.batch import Spelling, batch_of
from r2stream.rows.counts import PREDICTIONS, ROWS
from r2stream.rows.first_look import FirstLook
from r2stream.run.job import Job
from r2stream.settings import Settings
from r2stream.store.database import Database
from r2stream.text.buffers import text_array, text_buffers
from r2stream_connectors.formats.json_values import json_batch
from tests.support.command import counts, r2stream
from tests.support.oracle import START_S, assert_windows, stream, windows_of

CHOICES = {
    "ts": [
        START_S,
        START_S + 0.25,
        f"{START_S},5",
        "13/03/2026",
        "2026-03-01 24:00",
        7,
        2026030108,
        [START_S] * 2,
        {},
    ],
    "k": ["a", "[1,2]", [1, 2], [[1]], 7, None, " [1]"],
    "id": ["x", [1, 2], [], "[3]"],
    "y_pred": [1.5, "1,5", "$2", [1.5], [1, 2], [[1], [2]], [[1, 2]], [], " [1]", None],
    "a": [{"b": 1}, {"b": [1, 2]}, '{"b": 2.5}', 3],
    "a.b": [None, None, None, 4],
}


def picked(fields, messages):
    """What became of each message."""
    offsets, data = text_buffers(text_array(list(map(json.dumps, messages))))
    numbers = np.arange(len(messages))
    batch = json_batch(
        data, offsets[:-1], offsets[1:], fields.wanted, "t offset", numbers, Spelling(may_stop=False)
    )
    rows, outcomes = fields.pick(batch), [[] for _ in messages]
    for row, record in enumerate(rows.records_of(np.arange(rows.values.size)).tolist()):
        values = (
            rows.values.y[row],
            rows.values.p[row],
            rows.times[row],
            rows.segments[row],
            rows.ids and rows.ids.prints[row],
        )
        outcomes[record].append(repr(values))
    for rejected in rows.rejected:
        for record in rejected.records.tolist():
            outcomes[record].append(rejected.cause)
    return outcomes


@pytest.mark.parametrize(
    "settings",
    [
        {"y_true": "a.b"},
        {"y_true": "a.b|k", "decimal": ","},
        {"y_true": "a.b", "outputs": "u,v"},
        {"id": "id"},
    ],
)
def test_a_message_reads_the_same_alone_and_in_company(settings):
    rng = random.Random(0)
    job = Job(
        Settings.of(**{"time": "ts", "by": "k", "outputs": "rows"} | settings), Database(None, write=True)
    )
    fields = job.reducer.fields(PREDICTIONS if "id" in settings else ROWS)
    messages = [{name: rng.choice(values) for name, values in CHOICES.items()} for _ in range(250)]
    together = picked(fields, messages)
    assert together == [picked(fields, [message])[0] for message in messages]
    assert sum(outcome[0].startswith("(") for outcome in together) > 5


def test_rows_of_several_values_lead_to_the_flag():
    fields = Job(Settings.of(time="ts")).reducer.fields(ROWS)
    assert picked(fields, [{"ts": START_S, "y_true": [[1, 2]], "y_pred": [[1, 2]]}]) == [["unequal_lists"]]


UNION = pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1])])
ODD_COLUMNS = [
    *(
        pa.array([value])
        for value in ({"a": 1}, [{"a": 1}], [[[[1]]]], time(1), timedelta(1), date.max, True, b"\xff")
    ),
    pa.array([Decimal("1e30")]),
    pa.array([[(1, 2)]], pa.map_(pa.int8(), pa.int8())),
    pa.array([2**62], pa.timestamp("s", "Mars/Olympus")),
    pa.array([(1, 2, 3)], pa.month_day_nano_interval()),
    pa.array([b"x" * 16], pa.uuid()),
    pa.array([[1.0]], pa.list_view(pa.float16())),
    pa.RunEndEncodedArray.from_arrays([1], [1.5]),
    UNION,
    pa.StructArray.from_arrays([UNION], ["a"], mask=pa.array([True])),
    pa.DictionaryArray.from_arrays([0], pa.array([{"a": 1}])),
    pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 2))),
]


@pytest.mark.parametrize("setting", ["y_pred", "weight", "time", "by", "where", "id"])
@pytest.mark.parametrize("path", ["odd", "odd.a", "odd[0]", "odd|ts", "odd+odd"])
def test_no_column_type_stops_a_topic(setting, path):
    job = Job(
        Settings.of(**{setting: f"{path}=1" if setting == "where" else path}), Database(None, write=True)
    )
    fields = job.reducer.fields(job.reducer.sides[0])
    for column in ODD_COLUMNS:
        records = pa.record_batch({"odd": column, "ts": [START_S], "y_true": [1], "y_pred": [2]})
        batch = batch_of(records, fields.wanted, "t", 0, Spelling(may_stop=False))
        batch.has_schema = False
        rows = fields.pick(batch)
        assert rows.values.size + sum(len(each.records) for each in rows.rejected) == rows.selected
        assert rows.selected or setting == "where"


def test_one_large_message_does_not_use_up_the_patience_but_many_do():
    fields = Job(Settings.of(time="ts")).reducer.fields(ROWS)
    records = pa.record_batch({"ts": [20513] * 2000, "y_true": [1] * 2000, "y_pred": [2] * 2000})
    look, batch = (
        FirstLook(fields, resumed=False),
        batch_of(records, fields.wanted, "t", 0, Spelling(may_stop=False)),
    )
    rows, place = fields.pick(batch), batch.place
    batch.place = lambda _: "t[0] offset 0"
    look.see(rows, rows.rejected, continuous=True)
    batch.place = place
    with pytest.raises(InputError, match="--time-format"):
        look.see(rows, rows.rejected, continuous=True)


def test_a_message_of_the_wrong_type_is_rejected_alone(topics, state, tmp_path):
    table, body = (
        pa.table({"ts": [START_S], "y_true": [1.0], "y_pred": [{"value": 2.0}]}),
        pa.BufferOutputStream(),
    )
    with pa.ipc.new_stream(body, table.schema) as writer:
        writer.write_table(table)
    records = stream(200)
    topic = topics.filled([body.getvalue().to_pybytes(), records[0] | {"ts": 20513}, *records], 1)
    flags = ["--drain", "--time", "ts", "--by", "model", "--window", "5m", "--step", "1m"]
    done = r2stream("run", topics.url(topic), *flags, "--state", state, "--rejects", tmp_path / "bad")
    assert_windows(done.results, windows_of(records, 300, 60))
    assert counts(state)["rows.rejected.wrong_type"] == counts(state)["rows.rejected.bad_time"] == 1
    assert "--time-format" in done.stderr
    assert "not numbers" in (tmp_path / "bad").read_text()
