"""A real PostgreSQL server on loopback, with logical replication."""

import copy
import json
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.broker import free_port
from tests.support.command import eventually


def postgres_programs():
    """The folder of the server's programs, or None. Debian keeps it off the PATH."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return Path(found).resolve().parent if found else None


class Postgres:
    host, user, database = "127.0.0.1", "postgres", "postgres"

    def __init__(self):
        self.port, self.password = free_port(), secrets.token_hex()

    @property
    def url(self):
        return f"postgresql://{self.user}:{self.password}@{self.host}:{self.port}/{self.database}"

    def new_database(self, options=""):
        """The same server, for an empty database of it."""
        other = copy.copy(self)
        other.database = f"db_{secrets.token_hex(4)}"
        self.sql(f"CREATE DATABASE {other.database} {options}")
        return other

    @contextmanager
    def session(self):
        """Yields a function that runs statements, and leaves a transaction that they begin open."""
        from adbc_driver_manager import AdbcConnection, AdbcStatement
        from adbc_driver_postgresql import connect

        with connect(self.url) as database, AdbcConnection(database) as connection:

            def run(statements):
                with AdbcStatement(connection) as statement:
                    statement.set_sql_query(statements)
                    statement.execute_update()

            yield run

    def insert(self, table, records):
        """In one transaction. Columns that the records lack get their defaults."""
        names, rows = ", ".join(f'"{name}"' for name in records[0]), json.dumps(records)
        source = f"json_populate_recordset(NULL::{table}, $rows${rows}$rows$)"
        with self.session() as run:
            run(f"INSERT INTO {table} ({names}) SELECT {names} FROM {source}")

    def _client(self, program, *arguments):
        address = ["-h", self.host, "-p", str(self.port), "-U", self.user, "-d", self.database]
        return subprocess.run(
            [postgres_programs() / program, *address, *arguments],
            env={"PGPASSWORD": self.password},
            capture_output=True,
            text=True,
        )

    def is_ready(self):
        return self._client("pg_isready").returncode == 0

    def sql(self, statements):
        """Run them as one transaction. Returns the rows, as lists of text."""
        done = self._client("psql", "--no-psqlrc", "--quiet", "--tuples-only", "--no-align", "-c", statements)
        assert done.returncode == 0, done.stderr
        return [line.split("|") for line in done.stdout.splitlines()]


@contextmanager
def running_postgres(primary=None):
    """With a `primary`, it is a replica of that."""
    server, programs = Postgres(), postgres_programs()
    with ExitStack() as stack:
        # Not under pytest's folder, which only its owner may enter.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="postgres-")))
        log = stack.enter_context((folder / "server.log").open("wb"))
        options = {"cwd": folder, "stdout": log, "stderr": log}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            shutil.chown(folder, "postgres")
            options |= {"user": "postgres", "group": "postgres", "extra_groups": []}

        def logged():
            return Path(log.name).read_text()

        if primary:
            server.password, server.database = primary.password, primary.database
            source = ["-d", primary.url, "--write-recovery-conf", "--checkpoint=fast"]
            making = [programs / "pg_basebackup", *source]
        else:
            (folder / "password").write_text(server.password)
            login = ["-U", server.user, "--auth=scram-sha-256", "--pwfile=password"]
            making = [programs / "initdb", *login, "--no-locale", "--encoding=UTF8"]
        assert subprocess.run([*making, "-D", "data", "--no-sync"], **options).returncode == 0, logged()

        settings = {
            "listen_addresses": server.host,
            "port": server.port,
            "unix_socket_directories": "",
            "wal_level": "logical",
            "fsync": "off",
        }
        flags = [f"--{name}={value}" for name, value in settings.items()]
        processes = []

        def start():
            processes.append(subprocess.Popen([programs / "postgres", "-D", "data", *flags], **options))
            eventually(lambda: processes[-1].poll() is not None or server.is_ready())
            assert processes[-1].poll() is None, logged()

        def stop():
            """As a crash does. It ends its children too, and does not wait for a replica to catch up."""
            processes[-1].send_signal(signal.SIGQUIT)
            processes[-1].wait(60)

        server.start, server.stop = start, stop
        try:
            start()
            yield server
        finally:
            stop()
