"""A real PostgreSQL server on loopback, with logical replication."""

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
def running_postgres():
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

        (folder / "password").write_text(server.password)
        login = ["-U", server.user, "--auth=scram-sha-256", "--pwfile=password"]
        initdb = [programs / "initdb", "-D", "data", *login, "--no-sync", "--no-locale", "--encoding=UTF8"]
        assert subprocess.run(initdb, **options).returncode == 0, logged()

        settings = {
            "listen_addresses": server.host,
            "port": server.port,
            "unix_socket_directories": "",
            "wal_level": "logical",
            "fsync": "off",
        }
        flags = [f"--{name}={value}" for name, value in settings.items()]
        process = subprocess.Popen([programs / "postgres", "-D", "data", *flags], **options)
        try:
            eventually(lambda: process.poll() is not None or server.is_ready())
            assert process.poll() is None, logged()
            yield server
        finally:
            # Ends its children too, and does not wait for a replica to catch up.
            process.send_signal(signal.SIGQUIT)
            process.wait(60)
