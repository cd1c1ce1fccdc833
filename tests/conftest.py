import os

import pytest

from tests.support.broker import Broker, has_java
from tests.support.needs import need


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Those that start a broker or a browser are slow, and need the machine to themselves."""
    for item in items:
        if {"broker", "browser"} & set(getattr(item, "fixturenames", ())):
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
