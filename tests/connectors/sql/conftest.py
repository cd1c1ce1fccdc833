import pytest

from tests.support.needs import need
from tests.support.postgres import postgres_programs, running_postgres


@pytest.fixture(scope="package")
def server():
    need(postgres_programs(), "PostgreSQL")
    with running_postgres() as running:
        yield running


@pytest.fixture
def db(server):
    return server.new_database()
