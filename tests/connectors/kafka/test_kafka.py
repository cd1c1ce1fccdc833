"""Against a real broker."""

import json
import random
import ssl
import threading
import time

import psutil
import pyarrow as pa
import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition
from confluent_kafka.admin import NewPartitions
from kafka import KafkaProducer

from r2stream import Logger, Monitor
from r2stream.errors import ConnectorError
from r2stream.io import PlainReader
from r2stream.io.batch import Wanted
from r2stream.text.buffers import raw_values, values_of
from r2stream_connectors.kafka import KafkaOptions, backlog, troubles
from r2stream_connectors.kafka.client import connect, user_settings
from r2stream_connectors.kafka.source import KafkaSource
from tests.support.broker import PASSWORD, USER, Broker, free_port, has_java
from tests.support.command import Running, counts, eventually, r2stream, write_lines
from tests.support.crashes import crash_repeatedly
from tests.support.needs import need
from tests.support.oracle import START_S, assert_windows, by_window, stream, windows_of
from tests.support.reader import Reader
from tests.support.topics import Topics

RECORDS = stream(900)
EXPECTED = windows_of(RECORDS, 300, 60)
HOPPING = ["--time", "ts", "--by", "model", "--window", "5m", "--step", "1m"]


def ours(topics, topic, positions=None, **options):
    """Each record as the source reads it: place, time, key, header and value."""
    source = KafkaSource([topics.url(topic)], KafkaOptions(drain=True, **options))
    found = []
    try:
        for piece in source.read(
            PlainReader(Wanted(("kafka:time", "kafka:key", "kafka:header.h"))), positions, threading.Event()
        ):
            for batch in piece.decode() if piece.decode else ():
                times = values_of(batch.columns["kafka:time"], "i8").tolist()
                keys, headers = (raw_values(batch.columns[name]) for name in ("kafka:key", "kafka:header.h"))
                found += [
                    (batch.place(row), times[row], keys[row], headers[row], batch.raw(row))
                    for row in range(batch.size)
                ]
    finally:
        source.close()
    return found


def stock(topics, topic):
    return [
        (
            f"{topic}[{each.partition}] offset {each.offset}",
            each.timestamp,
            each.key,
            dict(each.headers).get("h"),
            (each.value or b"").decode(),
        )
        for each in topics.read(topic)
    ]


def test_topic_to_topic_gives_the_windows_of_the_same_file(topics, state, tmp_path):
    source, out = topics.filled(RECORDS, 3), topics.create(2)
    flags = ["--time", "ts", "--by", "model", "--window", "1h", "--step", "1m"]
    from_file = r2stream("run", write_lines(tmp_path / "rows.jsonl", RECORDS), *flags).results
    for _ in range(2):
        r2stream("run", topics.url(source), *flags, "--state", state, "--out", topics.url(out), "--drain")
    records = topics.read(out)
    assert len(records) == len(from_file)
    assert_windows(
        [json.loads(record.value) for record in records],
        {key: (each["n"], 0, each["r2"]) for key, each in by_window(from_file).items()},
    )
    assert list(json.loads(records[0].key)) == ["model", "window_start", "window_end"]


@pytest.mark.parametrize("codec", ["none", "gzip", "snappy", "lz4", "zstd"])
def test_codecs_from_two_clients_match_the_stock_consumer(topics, codec):
    def envelope(record):
        headers = [("x", None), ("h", b"old"), ("h", record["model"].encode())] if record["ts"] % 2 else []
        return {
            "key": None if record["ts"] % 3 else b"k",
            "headers": headers,
            "timestamp": record["ts"] * 1000,
        }

    topic = topics.filled(RECORDS, each=envelope, compression_type=codec, batch_num_messages=100)
    other = KafkaProducer(
        bootstrap_servers=topics.broker.address,
        compression_type=None if codec == "none" else codec,
        batch_size=200_000,
        linger_ms=50,
    )
    for record in RECORDS:
        other.send(topic, json.dumps(record).encode())
    other.close()
    expected = stock(topics, topic)
    assert len(expected) == 1800
    assert ours(topics, topic) == expected
    assert ours(topics, topic, {f"kafka:{topic}[0]": [137, -1, None]}) == expected[137:]


def test_transactions_tombstones_and_append_time_match_the_stock_consumer(topics):
    topic, rng = topics.create(message_timestamp_type="LogAppendTime"), random.Random(0)
    producers = [
        topics.producer(transactional_id=f"{topic}-{n}", compression_type=codec)
        for n, codec in enumerate(("none", "lz4"))
    ]
    for producer in producers:
        producer.init_transactions(30)
    for number in range(8):
        for producer in producers:
            producer.begin_transaction()
        for producer in producers * 2:
            for value in (b"{}", None, json.dumps(RECORDS[number]).encode() * 5):
                producer.produce(topic, value, b"key")
            producer.flush()
        for producer in producers:
            (producer.commit_transaction if rng.random() < 0.5 else producer.abort_transaction)(30)
    producers[0].begin_transaction()
    producers[0].produce(topic, b"still open")
    producers[0].flush()
    expected = stock(topics, topic)
    assert 0 < len(expected) < 96
    assert ours(topics, topic) == ours(topics, topic, kafka={"max_partition_fetch_bytes": 700}) == expected


def test_compacted_gaps_match_the_stock_consumer(topics):
    topic = topics.create(cleanup_policy="compact", segment_ms=100, min_cleanable_dirty_ratio=0)
    topics.send(topic, RECORDS, each=lambda record: {"key": str(record["ts"] % 97)}, batch_num_messages=50)

    def is_compacted():
        topics.send(topic, [b"{}"], each=lambda _: {"key": str(time.time())})
        return len(stock(topics, topic)) < 500

    eventually(is_compacted)
    eventually(lambda: ours(topics, topic) == stock(topics, topic), 10)


def test_past_the_size_limit_a_message_is_rejected_and_a_batch_of_several_is_a_loss(topics):
    topic, huge = topics.create(max_message_bytes=100 << 20), b" " * (65 << 20)
    large = {
        "compression_type": "zstd",
        "message_max_bytes": 100 << 20,
        "batch_size": 100 << 20,
        "linger_ms": 9000,
    }
    topics.send(topic, [huge], **large)
    topics.send(topic, [b"{}"])
    expected = ["(corrupt, or unpacks to over 64 MiB)", "{}"]
    assert [record[-1] for record in ours(topics, topic)] == expected
    topics.send(topic, [huge, b"{}"], **large)
    with pytest.raises(ConnectorError, match=r"offsets 2 to 3 .* over 64 MiB. Add --accept-loss"):
        ours(topics, topic)
    assert [record[-1] for record in ours(topics, topic, accept_loss=True)] == expected


def test_a_topic_that_takes_only_small_batches_gets_every_result(topics, state):
    source, out, tiny = (
        topics.filled(RECORDS),
        topics.create(max_message_bytes=2000),
        topics.create(max_message_bytes=200),
    )
    command = ["run", topics.url(source), *HOPPING, "--drain", "--state", state, "--out"]
    assert "Raise its max.message.bytes" in r2stream(*command, topics.url(tiny), status=1).stderr
    r2stream(*command, topics.url(out))
    assert_windows(topics.results(out), EXPECTED)
    assert len(topics.results(out)) == len(EXPECTED)


def test_a_logged_record_that_is_too_large_costs_only_itself(topics, caplog):
    topic, sizes = topics.create(max_message_bytes=3000), {20: 5000, 40: 4000, 60: 2 << 20}
    with Logger(topics.url(topic), topics.url(topic)) as logger:
        for number in range(100):
            logger.log_prediction(number, 1.0, note="x" * sizes.get(number, 50))
    assert [each["id"] for each in topics.results(topic)] == [n for n in range(100) if n not in sizes]
    assert "Raise its max.message.bytes. Messages that large are dropped" in caplog.text


def test_fields_from_key_and_record_time_over_several_topics(topics):
    def envelope(record):
        return {"key": json.dumps({"name": record["model"]}), "timestamp": record["ts"] * 1000}

    names = [topics.filled(half, 2, each=envelope) for half in (RECORDS[::2], RECORDS[1::2])]
    results = r2stream("run", *map(topics.url, names), "--by", "kafka:key.name", "--drain").results
    assert_windows(
        [result | {"model": result["kafka:key.name"]} for result in results], windows_of(RECORDS, 3600, 60)
    )
    later = r2stream(
        "run", topics.url(",".join(names)), "--start", START_S + 900, "--window", "1d", "--drain"
    ).results
    assert later[0]["n"] == sum(record["ts"] >= START_S + 900 for record in RECORDS)


def test_arrow_values_among_others(topics):
    def message(records):
        table, buffer = pa.Table.from_pylist(records), pa.BufferOutputStream()
        with pa.ipc.new_stream(buffer, table.schema) as writer:
            writer.write_table(table)
        return buffer.getvalue().to_pybytes()

    values = [message(RECORDS[:300]), message(RECORDS[:9])[:-40], message(RECORDS[300:800]), *RECORDS[800:]]
    done = r2stream("run", topics.url(topics.filled(values)), *HOPPING, "--drain")
    assert_windows(done.results, EXPECTED)
    assert "1 malformed" in done.stderr


def test_a_bad_message_costs_only_itself(topics, tmp_path):
    good = json.dumps(RECORDS[0]).encode()
    bad = [good[:30], good[30:], good + b"\n" + good, b"", None, b"\xff\xfe", b"\0\0\0\0\7avro"]
    topic = topics.filled([*bad, *RECORDS])
    done = r2stream("run", topics.url(topic), *HOPPING, "--drain", "--rejects", tmp_path / "bad")
    assert_windows(done.results, EXPECTED)
    causes = ["malformed"] * 4 + ["tombstone", "malformed", "unknown_schema"]
    rejects = list(map(json.loads, (tmp_path / "bad").read_text().splitlines()))
    assert [(each["place"], each["cause"]) for each in rejects] == [
        (f"{topic}[0] offset {n}", cause) for n, cause in enumerate(causes)
    ]


def test_quiet_idle_late_and_wild_streams(topics, state):
    topic = topics.create(3)
    sent = []

    def send_and_check(records, partition):
        topics.send(topic, records, partition=partition)
        sent.extend(record for record in records if record["ts"] < time.time())
        expected = windows_of(sent, 300, 60)
        run.until(
            lambda: (
                {key: each["n"] for key, each in by_window(run.results).items()}
                == {key: each[0] for key, each in expected.items()}
            )
        )
        assert_windows(run.results, expected)

    with Running(
        "run",
        topics.url(topic),
        *HOPPING,
        "--state",
        state,
        "--group",
        topic,
        "--kafka",
        "metadata_max_age_ms=300",
    ) as run:
        week_later = [record | {"ts": record["ts"] + 7 * 86_400} for record in RECORDS]
        send_and_check([RECORDS[0] | {"ts": 4_070_908_800}, *week_later], 0)
        topics.admin.create_partitions([NewPartitions(topic, 4)])[topic].result()
        topics.wait_for(topic, 4)
        send_and_check([*RECORDS, week_later[0]], 3)
        run.terminate()
    assert counts(state)["rows.counted"] == 1802
    committed = topics.admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(topic)])[
        topic
    ].result()
    assert {each.partition: each.offset for each in committed.topic_partitions} == {
        0: 901,
        1: 0,
        2: 0,
        3: 901,
    }


def test_start_latest_is_remembered(topics, state):
    topic = topics.filled(RECORDS[:50])
    command = ["run", topics.url(topic), *HOPPING, "--state", state, "--start", "latest", "--drain"]
    assert r2stream(*command).results == []
    topics.send(topic, RECORDS)
    assert_windows(r2stream(*command).results, EXPECTED)


@pytest.mark.slow
def test_kill_at_random_moments_counts_each_row_once(topics, state):
    records, source, out = stream(8000), topics.create(3), topics.create()
    command = ["run", topics.url(source), *HOPPING, "--state", state, "--out", topics.url(out)]
    crash_repeatedly(topics, command, state, [(source, record) for record in records])
    assert counts(state) == {"rows.read": 8000, "rows.counted": 8000}
    assert_windows(topics.results(out), windows_of(records, 300, 60))


def test_lost_offsets_stop_the_run_until_accepted(topics, state):
    topic = topics.filled(RECORDS[:100])
    command = ["run", topics.url(topic), *HOPPING, "--state", state, "--drain"]
    r2stream(*command)
    topics.send(topic, RECORDS[100:300])
    for future in topics.admin.delete_records([TopicPartition(topic, 0, 150)]).values():
        future.result()
    assert (
        "offsets 100 to 149 aged out before they were read. Add --accept-loss"
        in r2stream(*command, status=1).stderr
    )
    r2stream(*command, "--accept-loss")
    topics.admin.delete_topics([topic])[topic].result()
    eventually(lambda: topic not in topics.admin.list_topics(timeout=10).topics)
    topics.send(topics.create(name=topic), RECORDS[300:])
    assert "deleted and made again" in r2stream(*command, status=1).stderr
    assert_windows(
        r2stream(*command, "--accept-loss").results, windows_of(RECORDS[:100] + RECORDS[150:], 300, 60)
    )


def secure(broker, mechanism, password):
    settings = {
        "SECURITY_PROTOCOL": "SASL_SSL",
        "SASL_MECHANISM": mechanism,
        "SSL_CAFILE": str(broker.certificate),
    }
    settings |= {"SASL_PLAIN_USERNAME": USER, "SASL_PLAIN_PASSWORD": password}
    return {f"R2STREAM_KAFKA_{name}": value for name, value in settings.items()}


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256"])
def test_tls_and_sasl_keep_the_password_out_of_sight(topics, broker, state, mechanism):
    source, out = topics.filled(RECORDS), topics.create()
    base = f"kafka://127.0.0.1:{broker.secure_port}/"
    done = r2stream(
        "run",
        base + source,
        *HOPPING,
        "--drain",
        "--state",
        state,
        "--out",
        base + out,
        env=secure(broker, mechanism, PASSWORD),
    )
    assert_windows(topics.results(out), EXPECTED)
    assert PASSWORD.encode() not in state.read_bytes() + done.stderr.encode()


def test_a_busy_client_still_hears_why_its_login_was_refused(broker, monkeypatch):
    receive = ssl.SSLSocket.recv

    def late(*arguments):
        time.sleep(0.3)  # The refusal and the hang-up are then both waiting.
        return receive(*arguments)

    monkeypatch.setattr(ssl.SSLSocket, "recv", late)
    for name, value in secure(broker, "PLAIN", "wrong-secret").items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConnectorError, match="user name, password"):
        connect(KafkaProducer, f"127.0.0.1:{broker.secure_port}", user_settings({}, KafkaProducer))


@pytest.mark.slow
def test_failures_at_start_are_one_line(topics, broker):
    cases = [
        (f"kafka://127.0.0.1:{free_port()}/t", {}, "cannot connect to Kafka"),
        (topics.url("absent"), {}, 'there is no topic "absent"'),
        (
            f"kafka://127.0.0.1:{broker.secure_port}/t",
            secure(broker, "PLAIN", "wrong-secret"),
            "user name, password",
        ),
        ("kafka://me:wrong-secret@127.0.0.1:1/t", {}, "takes no password"),
    ]
    runs = [Running("run", url, env=env) for url, env, _ in cases]
    for run, (*_, message) in zip(runs, cases, strict=True):
        with run:
            assert run.wait() != 0
        assert message in run.stderr
        assert run.stderr.count("\n") == 1
        assert "wrong-secret" not in run.stderr
    assert "absent" not in topics.admin.list_topics(timeout=10).topics


def test_wrong_fields_are_named_and_nothing_is_skipped(topics, state):
    topic = topics.filled([{"actual": 1, "y_pred": 2}] * 1200)
    assert "Try --y-true actual" in r2stream("run", topics.url(topic), "--state", state, status=2).stderr
    assert (
        r2stream("run", topics.url(topic), "--y-true", "actual", "--state", state, "--drain").results[-1]["n"]
        == 1200
    )


@pytest.mark.slow
def test_a_topic_that_is_made_again_while_it_is_read(topics, monkeypatch):
    monkeypatch.setattr(troubles, "GRACE_S", 0.2)
    monkeypatch.setattr(backlog, "MAX_RECOVERY_S", 0.2)
    topic, often = topics.filled(RECORDS[:90], 3), {"metadata_max_age_ms": 200}
    with (
        Reader(topics.url(topic), kafka=often) as strict,
        Reader(topics.url(topic), kafka=often, accept_loss=True) as lenient,
    ):
        strict.until_read(90)
        lenient.until_read(90)
        topics.admin.delete_topics([topic])[topic].result()
        assert "is gone" in lenient.until(lambda last: last.troubles).troubles[f"topic {topic}"]
        topics.send(topics.create(2, name=topic), RECORDS[:200], 2)
        lenient.until_read(290)
        assert "deleted and made again" in str(eventually(lambda: strict.error))
    assert strict.seen[-1].records == 90


def test_a_monitor_consumes_a_topic(topics, state):
    topic, results = topics.filled(RECORDS[:400], 2), []
    for more in (RECORDS[400:], []):
        with Monitor("ts", "5m", "1m", "model", state) as monitor:
            results += [
                row
                for changed in monitor.consume(topics.url(topic), drain=True)
                for row in changed.to_pylist()
            ]
        topics.send(topic, more, 2)
    assert_windows(results, EXPECTED)


@pytest.mark.slow
def test_an_outage_is_waited_out_and_a_truncation_is_not(tmp_path, state):
    need(has_java(), "Java and Maven, to run Kafka")
    with Broker(tmp_path) as broker:
        topics = Topics(broker)
        source, out = topics.filled(RECORDS[:400], batch_num_messages=50), topics.create()
        command = ["run", topics.url(source), *HOPPING, "--state", state, "--out", topics.url(out)]
        with Running(*command) as run:
            run.until(lambda: counts(state).get("rows.read") == 400)
            broker.stop()
            files = psutil.Process(run.process.pid).num_fds()
            run.until(lambda: "is unreachable; waiting" in run.stderr)
            assert psutil.Process(run.process.pid).num_fds() <= files + 3
            broker.start()
            topics.send(source, RECORDS[400:], batch_num_messages=50)
            run.until(lambda: counts(state).get("rows.read") == 900 and "is back" in run.stderr)
            run.until(
                lambda: (
                    {key: each["n"] for key, each in by_window(topics.results(out)).items()}
                    == {key: each[0] for key, each in EXPECTED.items()}
                )
            )
            run.terminate()
        broker.stop()
        (segment,) = (tmp_path / "data" / f"{source}-0").glob("*.log")
        segment.write_bytes(segment.read_bytes()[:20_000])
        for checkpoint in (".kafka_cleanshutdown", "recovery-point-offset-checkpoint"):
            (tmp_path / "data" / checkpoint).unlink()
        broker.start()
        assert "was truncated" in r2stream(*command, status=1).stderr
        # Once the log has grown past our offset again, only the leader epoch shows it.
        topics.send(source, RECORDS)
        assert "was truncated" in r2stream(*command, "--drain", status=1).stderr
        r2stream(*command, "--drain", "--accept-loss")
        assert counts(state)["rows.read"] == 1800
