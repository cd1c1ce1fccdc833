"""Against three real brokers, with slow links, pauses, quotas and ACLs."""

import base64
import json
import threading
import time
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote_plus

import pytest

from r2stream import Logger
from r2stream.alerts.couriers import open_courier
from r2stream.errors import ConnectorError
from r2stream.io import open_sink
from r2stream_connectors.kafka import backlog, troubles
from tests.support.broker import USER, has_java
from tests.support.cluster import LOGIN, Cluster
from tests.support.command import Running, checkpoint, counts, eventually, r2stream
from tests.support.needs import need
from tests.support.oracle import START_S
from tests.support.reader import Reader

pytestmark = pytest.mark.slow

SPREAD = [[1], [2], [3]]
DAY_S = 86_400
JOIN = ["--id", "id", "--time", "ts", "--label-time", "ts", "--window", "1h", "--max-delay", "1d"]
LOGGED_IN = {f"R2STREAM_KAFKA_{name.upper()}": value for name, value in LOGIN.items()}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    need(has_java(), "Java and Maven, to run Kafka")
    with Cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


@pytest.fixture
def topics(cluster):
    cluster.wait_until_whole()
    return cluster.topics


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr(troubles, "GRACE_S", 0.5)
    monkeypatch.setattr(backlog, "MAX_RECOVERY_S", 0.5)


def rows(count, first_day=0, days=30, first_id=0, padding=0):
    """In perfect order, each both a prediction and its label."""
    return [
        {
            "id": first_id + number,
            "ts": START_S + first_day * DAY_S + number * days * DAY_S // count,
            "y_true": number % 97,
            "y_pred": number % 89,
            "features": "x" * padding,
        }
        for number in range(count)
    ]


@pytest.fixture(scope="module")
def month(cluster):
    """Predictions of 1 kB, two partitions on each broker, and their labels."""
    topics = cluster.topics
    predictions, labels = topics.create(replicas=SPREAD * 2), topics.create(replicas=[[1]])
    topics.send(predictions, rows(36_000, padding=900), 6, linger_ms=50)
    topics.send(labels, rows(36_000))
    return predictions, labels


@contextmanager
def pausing(broker, state):
    stop = threading.Event()

    def pause_now_and_then():
        eventually(lambda: stop.is_set() or counts(state))
        while not stop.is_set():
            with broker.frozen():
                stop.wait(2.5)
            stop.wait(1)

    thread = threading.Thread(target=pause_now_and_then)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("hindrance", ["link", "pauses", "quota"])
def test_a_hindered_replay_pairs_every_row(cluster, topics, month, state, hindrance):
    predictions, labels = (cluster.url(topic, "RELAYED") for topic in month)
    flags = [*JOIN, "--state", state, "--kafka", f"client_id={hindrance}"]
    with ExitStack() as stack:
        if hindrance == "quota":
            cluster.set_quota("quota", 3e6)
        elif hindrance == "link":
            stack.enter_context(cluster.slowed(4e6, brokers=[2]))
        else:
            stack.enter_context(cluster.slowed(2e7))  # So that the replay lasts into a pause.
            stack.enter_context(pausing(cluster.brokers[2], state))
            flags += ["--kafka", "fetch_max_bytes=1000000"]
        run = stack.enter_context(Running("run", predictions, "--labels", labels, *flags))
        run.until(lambda: counts(state).get("predictions.read") == counts(state).get("labels.read") == 36_000)
        run.terminate()
    assert counts(state)["predictions.paired"] == 36_000


def test_retain_on_a_slow_link_counts_every_row_and_still_prunes(cluster, topics, month, state):
    flags = ["--time", "ts", "--window", "1h", "--retain", "3d", "--state", state]
    with cluster.slowed(3e6, brokers=[2]), Running("run", cluster.url(month[0], "RELAYED"), *flags) as run:
        run.until(lambda: counts(state).get("rows.read") == 36_000)
        run.until(lambda: checkpoint(state).horizon * 3600 > START_S + 26 * DAY_S)
    assert counts(state)["rows.counted"] == 36_000


def test_lag_is_true_under_a_quota_and_grows_with_the_topic(cluster, topics):
    topic = topics.create(replicas=SPREAD)
    topics.send(topic, rows(24_000, padding=900), 3, batch_size=50_000)
    cluster.set_quota("slow", 2e5)
    with Reader(cluster.url(topic), kafka={"client_id": "slow"}) as reader:
        reader.until(lambda last: last.records and len(last.backlog) == 3)
        time.sleep(1.5)
        assert {each.records + sum(each.backlog.values()) for each in reader.seen if each.records} == {24_000}
        topics.send(topic, rows(300), 3)
        last = reader.until(lambda last: last.records + sum(last.backlog.values()) == 24_300, 5)
    assert last.records < 24_000


def test_a_quota_too_small_for_one_batch_is_reported(cluster, topics, monkeypatch):
    monkeypatch.setattr(troubles, "GRACE_S", 0.2)
    topic = topics.filled(rows(800, padding=900), linger_ms=500)
    cluster.set_quota("starved", 1e5)
    with Reader(cluster.url(topic), kafka={"client_id": "starved"}) as reader:
        last = reader.until(lambda last: "stalled partitions" in last.troubles)
    assert (last.records, last.backlog) == (0, {f"{topic}[0]": 800})
    assert f"sends none of the records waiting in {topic}[0]" in last.troubles["stalled partitions"]


def test_an_answer_that_outlasts_the_request_timeout_still_arrives(cluster, topics):
    topic = topics.create(replicas=[[2]])
    topics.send(topic, rows(2000, padding=900))
    with (
        cluster.slowed(8e5),
        Reader(cluster.url(topic, "RELAYED"), kafka={"request_timeout_ms": 1000}) as reader,
    ):
        reader.until_read(2000)


def test_a_partition_at_its_end_holds_time_back_from_the_moment_its_broker_freezes(
    cluster, topics, short_grace
):
    topic, producer = topics.create(replicas=SPREAD), topics.producer(linger_ms=0)
    producer.produce(topic, b"{}", partition=0)
    producer.flush()
    with Reader(cluster.url(topic)) as reader:
        reader.until_read(1)
        time.sleep(0.1)
        with cluster.brokers[2].frozen():
            producer.produce(topic, b"{}", partition=0)
            producer.flush()
            last = reader.until(lambda last: last.troubles)
        assert all(each.backlog == {f"{topic}[1]": 0} for each in reader.seen if each.records == 2)
        assert last.records == 2
        (sentence,) = last.troubles.values()
        assert f"broker 2 at {cluster.brokers[2].address} is unreachable" in sentence
        assert f"{topic}[1]" in sentence
        reader.until_read(2)


@pytest.mark.parametrize("held", ["rows", "predictions", "labels"])
def test_a_burst_just_after_a_broker_freezes_expires_nothing(cluster, topics, state, held):
    """The held side has a partition on the frozen broker, whose share of the burst comes late."""
    spread, whole, burst = (
        topics.create(replicas=[[1], [2]]),
        topics.create(replicas=[[1]]),
        rows(400, 1, first_id=8),
    )
    sources = {
        "rows": [cluster.url(spread), "--time", "ts", "--window", "1h", "--retain", "3d"],
        "predictions": [cluster.url(spread), "--labels", cluster.url(whole), *JOIN],
        "labels": [cluster.url(whole), "--labels", cluster.url(spread), *JOIN],
    }
    producer = topics.producer(linger_ms=0)

    def send(topic, records, partition=0):
        for record in records:
            producer.produce(topic, json.dumps(record), partition=partition)
        producer.flush()

    with Running("run", *sources[held], "--state", state) as run:
        for topic in (spread, whole):
            send(topic, rows(8, days=1))
        run.until(lambda: counts(state).get(f"{held}.read") == 8)
        time.sleep(1.5)  # Pruning comes every two seconds, and so now falls within the freeze.
        with cluster.brokers[2].frozen():
            send(whole, burst)
            send(spread, burst[::2])
            run.until(lambda: counts(state).get(f"{held}.read") == 208)
            time.sleep(1.5)
        send(spread, burst[1::2], 1)
        run.until(lambda: counts(state).get(f"{held}.read") == 408)
    assert counts(state)["rows.counted" if held == "rows" else "predictions.paired"] == 408


@pytest.mark.parametrize("delay_s", [0, 0.06], ids=["near", "far"])
def test_an_open_transaction_holds_a_busy_stream_back_and_an_idle_partition_does_not(
    cluster, topics, monkeypatch, delay_s
):
    monkeypatch.setattr(troubles, "HANGING_S", 1)
    topic = topics.create(replicas=SPREAD)
    hanging, producer = topics.producer(transactional_id=topic), topics.producer(linger_ms=0)
    hanging.init_transactions(30)
    hanging.begin_transaction()
    hanging.produce(topic, b"{}", partition=2)
    hanging.flush()
    with cluster.slowed(delay_s=delay_s), Reader(cluster.url(topic, "RELAYED")) as reader:
        reader.until(lambda last: last.backlog == {f"{topic}[2]": 0})
        for _ in range(150):
            producer.produce(topic, b"{}", partition=0)
            time.sleep(0.01)
        reader.until(lambda last: last.records == 150)
        busy = [each for each in reader.seen if each.records]
        assert sum(f"{topic}[1]" not in each.backlog for each in busy) > 0.6 * len(busy)
        assert all(f"{topic}[2]" in each.backlog for each in busy)
        reader.until(lambda last: "open transactions" in last.troubles)
        hanging.commit_transaction(30)
        reader.until_read(151)


def test_a_failover_troubles_no_one_and_leaves_producers_time_to_follow(cluster, topics, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_RECOVERY_S", 3)
    topic = topics.create(replicas=[[2, 1, 3], [3, 2, 1]])
    topics.send(topic, rows(100), 2)
    with Reader(cluster.url(topic), group=topic) as reader:
        reader.until_read(100)
        with cluster.brokers[2].frozen():
            reader.until(lambda last: f"{topic}[0]" in last.backlog)
            eventually(lambda: reader.leader(topic, 0) != 2)
            topics.send(topic, rows(100), 2)
            assert reader.until(lambda last: last.records == 200).backlog == {f"{topic}[0]": 0}
            reader.until_read(200)
    assert not any(each.troubles for each in reader.seen)


def test_a_broker_that_is_down_is_waited_for(cluster, topics, state, short_grace, tmp_path):
    """One outage serves for all of these, since a restart is slow."""
    predictions, labels = topics.create(replicas=[[1]]), topics.create(replicas=SPREAD)
    old, out = topics.create(replicas=SPREAD), topics.create(replicas=[[3]])
    topics.send(old, rows(300), 3)
    first, second = rows(300, days=1), rows(900, first_day=1, first_id=300)
    for topic, partitions in ((predictions, 1), (labels, 3)):
        topics.send(topic, first, partitions)
    join = ["run", cluster.url(predictions), "--labels", cluster.url(labels), *JOIN, "--state", state]
    writer = ["run", cluster.url(predictions), "--time", "ts", "--window", "1d", "--state", tmp_path / "w.db"]
    writer += ["--out", cluster.url(out), "--alert", "r2<2", "--alert-to", cluster.url(out)]
    draining = None
    with Running(*join) as run, Running(*writer) as writing:
        run.until(lambda: counts(state).get("predictions.paired") == 300)
        writing.until(lambda: counts(tmp_path / "w.db").get("rows.read") == 300)
        with cluster.stopped(3):
            topics.send(predictions, second)
            topics.send(labels, [row for row in second if row["id"] % 3 != 2], 2)
            with Reader(cluster.url(old), start="latest") as late:
                last = late.until(lambda last: last.troubles and last.backlog == {f"{old}[2]": 0})
            assert f"there is no leader for {old}[2]" in last.troubles[f"topic {old}"]
            draining = Reader(cluster.url(old), drain=True).__enter__()
            assert draining.until(lambda last: last.troubles).records == 200
            writing.until(lambda: "Results are kept" in writing.stderr)
            writing.until(lambda: "FIRING not sending" in writing.stderr)
            writing.terminate()
            run.until(lambda: f"no leader for {labels}[2]" in run.stderr)
            # It is logged before the commit, which may first have kernels to compile.
            run.until(lambda: f"{labels}[2]" in str(checkpoint(state).health.warnings))
            assert not counts(state).get("predictions.expired")
            assert not draining.has_ended
        run.until(lambda: "is back" in run.stderr)
        time.sleep(1)  # Its producers are slower to notice.
        topics.send(labels, [row for row in second if row["id"] % 3 == 2], partition=2)
        run.until(lambda: counts(state).get("labels.read") == 1200)
        run.terminate()
    assert counts(state)["predictions.paired"] == 1200
    draining.until_read(300)
    eventually(lambda: draining.has_ended)
    draining.__exit__(None)
    # The partition that had no leader also begins at its end, and not at its start.
    with Reader(cluster.url(old), late.positions, start="latest") as late:
        late.until_read(0)
    r2stream(*writer, "--drain")
    sizes = {
        each["window_start"]: each["n"] for each in topics.results(out) if "n" in each and "rule" not in each
    }
    assert sum(sizes.values()) == 1200


def test_one_frozen_broker_of_three_does_not_hold_up_the_start(cluster, topics):
    topic = topics.create(replicas=[[1]])
    with cluster.brokers[2].frozen():
        for number in range(1, 7):
            started_s = time.monotonic()
            sink = open_sink(cluster.url(topic), {})
            sink.publish([(None, b"{}")])
            sink.flush()
            sink.close(complete=True)
            with Reader(cluster.url(topic), drain=True) as reader:
                reader.until_read(number)
            assert time.monotonic() - started_s < 3


def test_a_run_needs_only_read_and_write_and_names_the_acl_that_it_lacks(cluster, topics, state):
    source, out, seen = topics.filled(rows(50)), topics.create(), topics.filled(rows(1))
    cluster.allow(READ=[source], WRITE=[out], DESCRIBE=[seen])
    source, out_url, seen_url = (cluster.url(topic, "LOGIN") for topic in (source, out, seen))
    flags = ["--time", "ts", "--window", "90d", "--drain"]
    done = r2stream("run", source, *flags, "--state", state, "--group", "g", "--out", out_url, env=LOGGED_IN)
    assert done.stderr.count("cannot commit offsets to group g: this user lacks its Read ACL") == 1
    assert sum(each["n"] for each in topics.results(out)) == 50
    for arguments, acl in (
        ([seen_url], "Read"),
        ([source, "--out", seen_url], "Write"),
        ([source, "--alert", "r2<0", "--alert-to", seen_url], "Write"),
        ([source, "--out", cluster.url(topics.create(), "LOGIN")], "Write"),
    ):
        said = r2stream("run", *arguments, *flags, env=LOGGED_IN, status=1).stderr
        assert said.endswith(f"Give it the {acl} ACL\n")
        assert said.count("\n") == 1


def test_a_write_acl_that_goes_and_comes_back(cluster, topics, caplog):
    alerts, logs = topics.create(), topics.create()
    cluster.allow(WRITE=[alerts, logs], DESCRIBE=[alerts])
    url, options = cluster.url(alerts, "LOGIN"), {"kafka": LOGIN}
    sink = open_sink(url, options)
    with open_courier(url, options) as courier:
        cluster.revoke(alerts, "WRITE")
        sink.publish([(None, b"{}")])
        with pytest.raises(ConnectorError, match="Give it the Write ACL") as raised:
            sink.flush()
        assert raised.type is ConnectorError
        sink.close(complete=False)
        with Logger(url, cluster.url(logs, "LOGIN"), kafka=LOGIN) as logger:
            logger.log_prediction("a", 1.0)
            courier.take([{"rule": "r", "segment": {}}])
            eventually(lambda: caplog.text.count("Give it the Write ACL") >= 2 and courier.trouble)
            cluster.allow(WRITE=[alerts])
            eventually(lambda: not courier.unsent and len(topics.results(alerts)) == 2)
        courier.close()
    assert logger.dropped == 0


SECRET = "oauth+s3cret/=%"


def token_for(user, life_s):
    parts = [{"alg": "none"}, {"sub": user, "iat": time.time() - 1, "exp": time.time() + life_s}]
    return "".join(
        base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") + "." for part in parts
    )


@contextmanager
def token_endpoint(life_s):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            login = base64.b64decode(self.headers["Authorization"].removeprefix("Basic ")).decode()
            login = list(map(unquote_plus, login.split(":")))
            is_right = (login, form) == (
                ["app", SECRET],
                {"grant_type": ["client_credentials"], "scope": ["kafka"]},
            )
            server.tokens.append(token_for(USER, life_s))
            self.send_response(200 if is_right else 401)
            self.end_headers()
            granted = {"access_token": server.tokens[-1], "expires_in": life_s}
            self.wfile.write(
                json.dumps(granted if is_right else {"error": "invalid_client", "got": login}).encode()
            )

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.tokens = []
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def test_oauthbearer_from_the_command_outlives_its_tokens(cluster, topics, state, tmp_path):
    source, out = topics.create(replicas=SPREAD), topics.create()
    cluster.allow(READ=[source], WRITE=[out])
    topics.send(source, rows(30), 3)
    command = ["run", cluster.url(source, "LOGIN"), "--time", "ts", "--window", "90d", "--state", state]
    command += ["--out", cluster.url(out, "LOGIN")]
    command += ["--kafka", "security.protocol=SASL_PLAINTEXT", "--kafka", "sasl.mechanism=OAUTHBEARER"]
    with token_endpoint(life_s=3) as endpoint:
        (tmp_path / "oauth.toml").write_text(
            f'[kafka]\nsasl_oauthbearer_token_endpoint_url = "http://127.0.0.1:{endpoint.server_port}/token"\n'
            'sasl_oauthbearer_client_id = "app"\nsasl_oauthbearer_scope = "kafka"\n'
            'sasl_oauthbearer_extensions = "logicalCluster=one, identityPoolId=two"\n'
        )
        granted, name = (
            [*command, "--config", tmp_path / "oauth.toml"],
            "R2STREAM_KAFKA_SASL_OAUTHBEARER_CLIENT_SECRET",
        )
        refused = r2stream(*granted, env={name: "wrong-secret"}, status=1).stderr
        with Running(*granted, env={name: SECRET}) as run:
            run.until(lambda: counts(state).get("rows.read") == 30)
            time.sleep(4)
            topics.send(source, rows(30), 3)
            run.until(
                lambda: sum({each["window_end"]: each["n"] for each in topics.results(out)}.values()) == 60
            )
            run.terminate()
    assert "cannot get a token from 127.0.0.1: it answers with status 401 (invalid_client)" in refused
    assert "wrong-secret" not in refused
    assert not any(
        each.encode() in state.read_bytes() + run.stderr.encode() for each in (SECRET, *endpoint.tokens)
    )
    (tmp_path / "token").write_text(token_for(USER, 60) + "\n")
    topics.send(source, rows(30), 3)
    r2stream(*command, "--drain", "--kafka", f"sasl_oauthbearer_token_file={tmp_path / 'token'}")
    assert counts(state)["rows.read"] == 90
