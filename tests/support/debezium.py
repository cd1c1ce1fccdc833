"""Debezium's real PostgreSQL connector, in a standalone Kafka Connect worker on loopback."""

import subprocess
from contextlib import contextmanager

from tests.support.broker import free_port, jars


def _write_properties(path, settings):
    path.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    return path


def _connector(name, postgres):
    return {
        "name": name,
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "database.hostname": postgres.host,
        "database.port": postgres.port,
        "database.user": postgres.user,
        "database.password": postgres.password,
        "database.dbname": postgres.database,
        "plugin.name": "pgoutput",
        "topic.prefix": name,
        # Connectors that start together would race to create one they shared.
        "slot.name": name,
        "publication.name": name,
        "poll.interval.ms": 50,
    }


@contextmanager
def running_debezium(folder, broker, postgres, connectors):
    """`connectors` is {topic prefix: settings}. Yields a function that fails once the worker or a task has."""
    worker = {
        "bootstrap.servers": broker.address,
        "listeners": f"http://127.0.0.1:{free_port()}",
        "offset.storage.file.filename": folder / "offsets",
        "key.converter": "org.apache.kafka.connect.json.JsonConverter",
        "value.converter": "org.apache.kafka.connect.json.JsonConverter",
        "plugin.discovery": "service_load",  # Scanning every class takes seconds.
    }
    files = [_write_properties(folder / "worker.properties", worker)]
    for name, settings in connectors.items():
        files.append(_write_properties(folder / f"{name}.properties", _connector(name, postgres) | settings))
    java = ["java", "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-cp", f"{jars('debezium')}/*"]
    log = folder / "connect.log"
    with log.open("wb") as file:
        process = subprocess.Popen(
            [*java, "org.apache.kafka.connect.cli.ConnectStandalone", *files], stdout=file, stderr=file
        )

    def check():
        logged = log.read_text()
        assert process.poll() is None, logged[-3000:]
        # The worker outlives a task that fails.
        assert "unrecoverable exception" not in logged, logged[logged.index("unrecoverable exception") :][
            :5000
        ]

    try:
        yield check
    finally:
        process.kill()
        process.wait()
