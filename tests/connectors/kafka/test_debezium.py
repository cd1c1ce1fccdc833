"""The Debezium recipe of docs/corrections.md and its notes, from a real PostgreSQL through Kafka Connect."""

import base64
import json
import re
import shlex
import time

import pytest

from tests.support.command import ROOT, Running, counts, eventually, r2stream
from tests.support.debezium import running_debezium
from tests.support.needs import need
from tests.support.oracle import assert_r2, exact_r2
from tests.support.postgres import postgres_programs, running_postgres
from tests.support.topics import Topics

pytestmark = pytest.mark.slow

DAY_S = 86_400
PREDICTED = {order: 10.0 * order + 3 * (-1) ** order for order in range(1, 14)}
DOUBLES = {"decimal.handling.mode": "double"}
NO_SCHEMAS = {"key.converter.schemas.enable": "false", "value.converter.schemas.enable": "false"}
JSON = dict.fromkeys(("key.converter", "value.converter"), "org.apache.kafka.connect.json.JsonConverter")
# By topic prefix. A connector's converter settings count only where it names the converter too.
CONNECTORS = {"shop": JSON | NO_SCHEMAS | DOUBLES, "base64": JSON | NO_SCHEMAS, "schemas": DOUBLES}

TABLE = """
    CREATE TABLE orders (id integer PRIMARY KEY, paid numeric(10, 2), paid_at timestamptz);
    INSERT INTO orders SELECT id, id * 10.25, now() - interval '29 days' FROM generate_series(1, 10) id;
"""
SNAPSHOT = ["r"] * 10
# Each with the `op` of the messages that it causes. None is a tombstone.
CHANGES = [
    ("INSERT INTO orders (id) VALUES (11)", ["c"]),
    ("UPDATE orders SET paid = 104.5, paid_at = now() - interval '28 days' WHERE id = 11", ["u"]),
    ("UPDATE orders SET paid = 33.33 WHERE id = 2", ["u"]),
    ("DELETE FROM orders WHERE id = 3", ["d", None]),
    ("DELETE FROM orders WHERE id = 4", ["d", None]),
    # Paid before the row that it replaces, so that only the delete lets it count under --label-time.
    ("INSERT INTO orders VALUES (4, 50.01, now() - interval '29 days 1 hour')", ["c"]),
    ("UPDATE orders SET paid = NULL WHERE id = 5", ["u"]),
    ("UPDATE orders SET paid = NULL, paid_at = NULL WHERE id = 6", ["u"]),
    ("UPDATE orders SET paid = 77.7, paid_at = paid_at - interval '2 hours' WHERE id = 8", ["u"]),
    ("INSERT INTO orders (id) VALUES (13)", ["c"]),
    ("DELETE FROM orders WHERE id = 13", ["d", None]),
    ("UPDATE orders SET id = 12 WHERE id = 7", ["d", None, "c"]),
]
OPS = SNAPSHOT + [op for _, ops in CHANGES for op in ops]


class Shop:
    """`public.orders` is for a test to change. `past.orders` has been through all of CHANGES."""

    def __init__(self, postgres, topics, check_debezium):
        self._postgres, self._topics, self._check_debezium = postgres, topics, check_debezium

    def sql(self, schema, statement):
        return self._postgres.sql(f"SET search_path = {schema}; {statement}")

    def messages(self, topic, count):
        def arrived():
            self._check_debezium()
            found = self._topics.read(topic)
            return found if len(found) >= count else None

        return eventually(arrived, 120)

    def expected(self, schema):
        """n and R² of what the table holds now."""
        paid = self.sql(schema, "SELECT id, paid FROM orders WHERE paid IS NOT NULL")
        return len(paid), exact_r2([(float(amount), PREDICTED[int(order)]) for order, amount in paid])


@pytest.fixture(scope="module")
def shop(request, tmp_path_factory):
    need(postgres_programs(), "PostgreSQL's server")
    broker = request.getfixturevalue("broker")
    topics = Topics(broker)
    names = [f"{prefix}.{schema}.orders" for prefix in CONNECTORS for schema in ("public", "past")]
    for name in names:
        topics.create(name=name)
    with running_postgres() as postgres:
        postgres.sql(f"{TABLE} CREATE SCHEMA past; SET search_path = past; {TABLE}")
        with running_debezium(tmp_path_factory.mktemp("connect"), broker, postgres, CONNECTORS) as check:
            shop = Shop(postgres, topics, check)
            for name in names:
                shop.messages(name, len(SNAPSHOT))
            for statement, _ in CHANGES:
                shop.sql("past", statement)
            for prefix in CONNECTORS:
                shop.messages(f"{prefix}.past.orders", len(OPS))
            yield shop


def section():
    return (ROOT / "docs/corrections.md").read_text().split("### Debezium\n")[1].split("\n## ")[0]


@pytest.fixture
def recipe(topics, state):
    """The page's arguments, with our topics and state file in place of its own."""

    def arguments(labels="shop.public.orders", age_s=60):
        made_s = int(time.time()) - age_s
        predictions = topics.filled(
            [{"id": order, "ts": made_s, "y_pred": value} for order, value in PREDICTED.items()]
        )
        places = {
            "predictions": topics.url(predictions),
            "shop.public.orders": topics.url(labels),
            "orders.db": str(state),
        }
        _, *words = shlex.split(re.search(r"```sh recipe\n([^`]*)", section())[1].replace("\\\n", ""))
        words = [places.get(word.split("/")[-1], word) for word in words]
        assert set(places.values()) <= set(words), "the recipe names other topics, or another state file"
        return words

    return arguments


def assert_scores(done, n, r2):
    assert done.results[-1]["n"] == n, done.stderr
    assert_r2(done.results[-1]["r2"], r2)


def test_the_recipe_follows_each_change_to_the_table(shop, recipe, state):
    with Running(*recipe()) as monitor:

        def agrees():
            return [(each["n"], each["r2"]) for each in monitor.results[-1:]] == [
                pytest.approx(shop.expected("public"), rel=1e-11)
            ]

        sent = len(SNAPSHOT)
        monitor.until(agrees)
        for statement, ops in CHANGES:
            shop.sql("public", statement)
            sent += len(ops)
            # A change that must not move the score would pass before it had been read.
            monitor.until(lambda sent=sent: counts(state).get("labels.read") == sent)
            monitor.until(agrees)
        monitor.terminate()
    assert_scores(monitor, *shop.expected("public"))
    assert "skipped" not in monitor.stderr


def test_debezium_sends_what_these_tests_are_meant_to_cover(shop):
    messages = shop.messages("shop.past.orders", len(OPS))
    assert [each.value and json.loads(each.value)["op"] for each in messages] == OPS


def test_a_replay_gives_the_table_as_it_is_now(shop, recipe):
    done = r2stream(*recipe("shop.past.orders"), "--drain")
    assert_scores(done, *shop.expected("past"))
    assert "skipped" not in done.stderr


def test_without_label_delete_only_deletes_withdraw(shop, recipe):
    words = recipe("shop.past.orders")
    flag = words.index("--label-delete")
    done = r2stream(*words[:flag], *words[flag + 2 :], "--drain")
    set_to_null = sum("paid = NULL" in statement for statement, _ in CHANGES)
    assert done.results[-1]["n"] == shop.expected("past")[0] + set_to_null


def test_a_numeric_is_base64_by_default(shop, recipe):
    assert "`decimal.handling.mode=double`" in section()
    first = json.loads(shop.messages("base64.past.orders", 1)[0].value)["after"]
    assert int.from_bytes(base64.b64decode(first["paid"]), signed=True) == 1025 * first["id"]
    done = r2stream(*recipe("base64.past.orders"), "--drain")
    assert_scores(done, 0, None)
    assert "not a number" in done.stderr


def test_with_schemas_each_path_starts_with_payload(shop, recipe):
    assert "`payload.`" in section()
    words = [
        re.sub(r"(^|\|)(?=(after|before)\.)", r"\1payload.", word) for word in recipe("schemas.past.orders")
    ]
    done = r2stream(*words, "--drain")
    assert_scores(done, *shop.expected("past"))
    assert "skipped" not in done.stderr


def test_with_schemas_the_plain_recipe_names_the_way_out(shop, recipe):
    done = r2stream(*recipe("schemas.past.orders"), "--drain", status=2)
    assert "--y-true payload.after.paid" in done.stderr


def test_a_snapshot_is_too_late_for_old_predictions(shop, recipe):
    done = r2stream(*recipe("shop.past.orders", age_s=30 * DAY_S), "--drain")
    assert_scores(done, 0, None)
    assert "--label-time" in done.stderr


def test_the_tables_own_time_pairs_a_snapshot_with_old_predictions(shop, recipe):
    flag = re.search(r"`(--label-time [^`]+)`", section())[1].split()
    done = r2stream(*recipe("shop.past.orders", age_s=30 * DAY_S), *flag, "--drain")
    assert "differ" not in done.stderr
    assert_scores(done, *shop.expected("past"))
    assert "skipped" not in done.stderr
