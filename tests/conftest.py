import os
from contextlib import closing

import pytest

from tests.support.broker import Broker, has_java
from tests.support.needs import need


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Those that start a server or a browser are slow, and need the machine to themselves."""
    for item in items:
        if {"broker", "browser", "s3"} & set(getattr(item, "fixturenames", ())):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    need(has_java(), "Java and Maven, to run Kafka")
    with Broker(tmp_path_factory.mktemp("kafka"), secure=True) as running:
        yield running


@pytest.fixture
def topics(broker):
    from tests.support.topics import Topics

    return Topics(broker)


@pytest.fixture(scope="session")
def s3():
    from tests.support.s3 import running_s3, weed_program

    need(weed_program(), "SeaweedFS, as an S3 server")
    with running_s3() as server:
        yield server


@pytest.fixture
def prefix(s3, monkeypatch):
    """This process, and the commands that it starts, reach no other store."""
    from tests.support.s3 import Link, Prefix

    with closing(Link(s3.port)) as link:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        made = Prefix(s3, link)
        for name, value in made.env.items():
            monkeypatch.setenv(name, value)
        yield made


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state.db"


@pytest.fixture
def spill_at(monkeypatch):
    """Call it with the number of kept rows that are to go to disk at once."""
    return lambda rows: monkeypatch.setattr("r2stream.join.kept.SPILL_ROWS", rows)


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("R2STREAM_")]:
        monkeypatch.delenv(name)
