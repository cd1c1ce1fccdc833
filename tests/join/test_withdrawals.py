"""Records that take a label back."""

import json
import shlex
from contextlib import nullcontext

import pytest
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from r2stream import InputError, Monitor
from tests.support.command import counts, r2stream, write_lines
from tests.support.oracle import START_S, assert_r2, exact_r2, shared
from tests.support.registry import registry, serializer_for

PREDICTIONS = [{"id": order, "ts": START_S, "y_pred": 10.0 * order + order % 3} for order in range(1, 6)]
LABELS = [{"id": order, "at": START_S + 60, "y_true": 10.0 * order, "kind": "paid"} for order in range(1, 6)]
JOIN = {"id": "id", "time": "ts", "window": "1h", "max_delay": "1d"}


def check(result, *orders, **corrected):
    labels = {order: 10.0 * order for order in orders} | {int(name[1:]): y for name, y in corrected.items()}
    assert result["n"] == len(labels)
    assert_r2(result["r2"], exact_r2([(y, PREDICTIONS[order - 1]["y_pred"]) for order, y in labels.items()]))


def joined(labels, *, one_by_one=False, predictions_last=False, **settings):
    with Monitor(**JOIN | settings) as monitor:
        monitor.add_predictions([] if predictions_last else PREDICTIONS)
        for batch in [[each] for each in labels] if one_by_one else [labels]:
            monitor.add_labels(batch)
        monitor.add_predictions(PREDICTIONS if predictions_last else [])
        tally = monitor.counts
        assert sum(n for name, n in tally.items() if name.startswith("labels")) == 2 * tally["labels.read"]
        return monitor.query().to_pylist()[0], tally


EVERY_ORDER = pytest.mark.parametrize("order", [{}, {"one_by_one": True}, {"predictions_last": True}])


@EVERY_ORDER
def test_a_withdrawal_needs_no_value_and_a_later_label_counts_again(order):
    voids = [{"id": each, "status": "void"} for each in (2, 3, 99)]
    labels = [*LABELS, *voids, LABELS[2] | {"y_true": 33.0}]
    result, tally = joined(labels, label_delete="status=void", label_where="kind=paid", **order)
    check(result, 1, 4, 5, _3=33.0)
    assert (tally["labels.withdrawals"], tally["predictions.waiting"]) == (3, 1)


@EVERY_ORDER
def test_a_timed_withdrawal_is_a_label_of_no_value(order):
    ages_s = {1: 0, 2: 120, 3: 2 * 86_400}
    voids = [{"id": each, "at": START_S + age_s, "status": "void"} for each, age_s in ages_s.items()]
    result, _ = joined([*LABELS, *voids], label_delete="status=void", label_time="at", **order)
    check(result, 1, 3, 4, 5)


@EVERY_ORDER
def test_the_last_change_event_stands_whatever_its_time(order, caplog):
    events = [{"op": "c", "after": label} for label in LABELS]
    events += [{"op": "u", "after": LABELS[0] | {"y_true": 13.0, "at": START_S + 1}}]
    events += [{"op": "u", "after": LABELS[1] | {"y_true": 24.0}}, {"op": "d", "before": LABELS[2]}]
    events += [{"op": "u", "after": LABELS[3] | {"kind": "refunded", "at": START_S}}]
    paths = {"label_id": "after.id|before.id", "y_true": "after.y_true", "label_time": "after.at"}
    result, _ = joined(events, label_delete="after.kind=refunded", **paths, **order)
    check(result, 5, _1=13.0, _2=24.0)
    assert "differ" not in caplog.text


def test_one_withdrawal_takes_a_whole_list():
    with Monitor(id="id", label_delete="status=void") as monitor:
        monitor.add_predictions([{"id": order, "y_pred": [1.0, 2.0, 3.0]} for order in (1, 2)])
        monitor.add_labels([{"id": order, "y_true": [1.0, 2.0, 3.0 + order]} for order in (1, 2)])
        (result,) = monitor.add_labels([{"id": 2, "status": "void"}]).to_pylist()
    assert result["n"] == 3
    assert_r2(result["r2"], exact_r2([(1, 1), (2, 2), (4, 3)]))


def test_withdrawals_may_have_a_file_of_their_own(tmp_path):
    (folder := tmp_path / "labels").mkdir()
    write_lines(folder / "a.jsonl", LABELS[:2])
    (folder / "b.csv").write_text(
        "id,at,y_true\n" + "".join(f"{each},{START_S},{each}0\n" for each in (3, 4))
    )
    (folder / "c.csv").write_text("id,status\n3,void\n")
    with Monitor(label_delete="status=void", label_time="at", **JOIN) as monitor:
        list(monitor.consume(str(write_lines(tmp_path / "p.jsonl", PREDICTIONS)), str(folder)))
        check(monitor.query().to_pylist()[0], 1, 2, 4)


def test_a_misspelt_field_is_refused(tmp_path):
    (tmp_path / "p.csv").write_text("id,y_pred\n1,2\n")
    (tmp_path / "l.csv").write_text("id,y_true,status\n1,2,void\n")
    with (
        Monitor(id="id", label_delete="state=void") as monitor,
        pytest.raises(InputError, match=r"it has: .*status"),
    ):
        list(monitor.consume(str(tmp_path / "p.csv"), str(tmp_path / "l.csv")))


@pytest.mark.parametrize(
    "labels", ["id,y_true,status\n1,2,void\n", '{"id": 1, "y_true": 2, "status": "void"}\n']
)
def test_a_field_that_no_label_has_is_reported_until_one_does(tmp_path, state, labels):
    (tmp_path / "p.csv").write_text("id,y_pred\n1,2\n")
    (tmp_path / "l.txt").write_text(labels)
    command = ["run", tmp_path / "p.csv", "--id", "id", "--label-delete", "kind=void", "--labels"]
    said = 'no label has had the field "kind"'
    assert said in r2stream(*command, tmp_path / "l.txt", status=2).stderr
    assert said in r2stream(*command, tmp_path / "l.txt", "--state", state).stderr
    (tmp_path / "voids.csv").write_text("id,kind\n1,void\n")
    assert said not in r2stream(*command, tmp_path / "voids.csv", "--state", state).stderr


@pytest.mark.parametrize("condition", ["staus=", "staus=void", "kind="])
def test_a_mistyped_field_in_json_withdraws_nothing(tmp_path, state, condition):
    labels = write_lines(tmp_path / "l.jsonl", [label | {"status": "paid"} for label in LABELS])
    with Monitor(label_delete=condition, state=state, **JOIN) as monitor:
        with pytest.raises(InputError, match=r"it has: .*status") if "staus" in condition else nullcontext():
            list(monitor.consume(str(write_lines(tmp_path / "p.jsonl", PREDICTIONS)), str(labels)))
        assert "labels.withdrawals" not in monitor.counts


def test_a_delete_in_a_file_of_change_events():
    folder = shared("faults/inputs/cdc-delete")
    done = r2stream(*shlex.split((folder / "cmd").read_text())[1:], cwd=folder)
    assert_r2(done.results[-1]["r2"], float((folder / "expected").read_text().split()[0]))


KEYS = {
    "text": str,
    "object": lambda order: json.dumps({"id": order}),
    "with its schema": lambda order: json.dumps({"schema": {}, "payload": {"id": order}}),
    "Java's Long": lambda order: order.to_bytes(8),
    "Java's Integer": lambda order: order.to_bytes(4),
}


def drained(topics, state, key_of_label, tombstone_keys, **options):
    labels = topics.filled(LABELS, each=lambda label: {"key": key_of_label(label["id"])})
    for key in tombstone_keys:
        topics.send(labels, [None], each=lambda _, key=key: {"key": key})
    with Monitor(id="id", max_delay="30000d", state=state) as monitor:
        list(
            monitor.consume(topics.url(topics.filled(PREDICTIONS)), topics.url(labels), drain=True, **options)
        )
        return monitor.query().to_pylist()[0]


@pytest.mark.parametrize("spelling", KEYS)
def test_a_tombstone_whose_key_is_the_id(topics, state, spelling):
    key = KEYS[spelling]
    check(drained(topics, state, key, [key(2), key(99), None, b"\xff\x00"]), 1, 3, 4, 5)
    assert (counts(state)["labels.withdrawals"], counts(state)["labels.rejected.tombstone"]) == (1, 3)


def test_integer_keys_of_any_size_and_sign(topics, state):
    ids = [int.from_bytes(b"ABCD"), 2_000_000_000, -7, 600_000_000, 12]
    key = {"each": lambda record: {"key": record["id"].to_bytes(4, signed=True)}}
    labels = topics.filled([{"id": order, "y_true": order % 7} for order in ids], **key)
    for order in ids[:3]:
        topics.send(labels, [None], each=lambda _, order=order: {"key": order.to_bytes(4, signed=True)})
    predictions = topics.filled([{"id": order, "y_pred": 1} for order in ids])
    with Monitor(id="id", max_delay="1d", state=state) as monitor:
        list(monitor.consume(topics.url(predictions), topics.url(labels), drain=True))
    assert (counts(state)["labels.withdrawals"], counts(state)["predictions.paired"]) == (3, 2)


@pytest.mark.parametrize("kind", ["Avro record", "Avro string", "Protobuf", "refused"])
def test_a_tombstone_whose_key_has_a_schema(topics, state, kind, caplog):
    record = json.dumps({"type": "record", "name": "Key", "fields": [{"name": "id", "type": "long"}]})
    with registry(proto := 'syntax = "proto3"; message Key { int64 id = 1; }') as server:
        message, write_proto = serializer_for(proto, "Key", server.client)
        write, make = {
            "Avro string": (AvroSerializer(server.client, '"string"'), str),
            "Protobuf": (write_proto, lambda order: message(id=order)),
        }.get(kind) or (AvroSerializer(server.client, record), lambda order: {"id": order})
        keys = {order: write(make(order), SerializationContext("t", MessageField.KEY)) for order in range(9)}
        if kind == "refused":
            server.override = lambda _: (403, {"error_code": 40301, "message": "denied"})
        found = drained(topics, state, keys.get, [keys[2]], registry=server.url)
    check(found, 1, *[2] * (kind == "refused"), 3, 4, 5)
    assert ("tombstones are rejected" in caplog.text) == (kind == "refused")


def test_a_customers_tombstone_does_not_withdraw_the_order_of_that_number(topics, state):
    check(drained(topics, state, lambda order: str(6 - order // 2), ["5"]), 1, 2, 3, 4, 5)
    assert counts(state)["labels.rejected.tombstone"] == 1
