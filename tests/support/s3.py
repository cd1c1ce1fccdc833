"""A real S3 server on loopback, SeaweedFS, and a link to it that can be slowed, cut and watched."""

import asyncio
import json
import os
import re
import secrets
import shutil
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.broker import free_port
from tests.support.command import ROOT, eventually

_HOST, _REGION = "127.0.0.1", "us-east-1"
_REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) (\S+) HTTP/1\.1\r\n")


def weed_program():
    return shutil.which("weed") or shutil.which("weed", path=ROOT / ".venv/seaweedfs/bin")


class Link:
    """Between a client and the server. `fault` may answer a request itself, with a status and a code."""

    def __init__(self, server_port, delay_s=0.0):
        self.port, self.delay_s, self.is_cut = free_port(), delay_s, False
        self.requests, self.fault = [], lambda request: None
        self._server_port, self._loop = server_port, asyncio.new_event_loop()
        self._writers = set()
        self._listener = self._loop.run_until_complete(
            asyncio.start_server(self._serve, _HOST, self.port, backlog=2048)
        )
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    async def _serve(self, client_reader, client):
        with suppress(OSError):
            server_reader, server = await asyncio.open_connection(_HOST, self._server_port)
            self._writers |= {client, server}
            await asyncio.gather(self._pass(client_reader, server, client), self._pass(server_reader, client))
            self._writers -= {client, server}
        client.close()

    async def _pass(self, reader, writer, asker=None):
        with suppress(OSError):
            while (data := await reader.read(1 << 18)) and not self.is_cut:
                if asker and (line := _REQUEST.match(data)):
                    self.requests.append(request := unquote(f"{line[1].decode()} {line[2].decode()}"))
                    await asyncio.sleep(self.delay_s)
                    if fault := self.fault(request):
                        asker.write(_refusal(*fault, data))
                        break
                writer.write(data)
                await writer.drain()
        writer.close()

    async def _end(self):
        self._listener.close()
        for writer in list(self._writers):
            writer.transport.abort()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

    def close(self):
        asyncio.run_coroutine_threadsafe(self._end(), self._loop).result(30)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


def _refusal(status, code, request):
    """Like S3's, it repeats the request's headers."""
    headers = request.partition(b"\r\n\r\n")[0].replace(b"&", b"&amp;").decode()
    body = f"<Error><Code>{code}</Code><Message>No.</Message><CanonicalRequest>{headers}</CanonicalRequest></Error>"
    body = "" if request.startswith(b"HEAD") else body
    return f"HTTP/1.1 {status} No\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n{body}".encode()


class S3:
    def __init__(self):
        self.port, self.key, self.secret = free_port(), secrets.token_hex(10).upper(), secrets.token_hex(20)
        self.client = botocore.session.Session().create_client(
            "s3",
            _REGION,
            endpoint_url=f"http://{_HOST}:{self.port}",
            aws_access_key_id=self.key,
            aws_secret_access_key=self.secret,
            config=Config(
                retries={"total_max_attempts": 8},  # It drops some writes that come at once.
                proxies={},
                max_pool_connections=8,
                request_checksum_calculation="when_required",
            ),
        )

    def environment(self, port=None):
        """With all of these, no client looks for a region or credentials anywhere else."""
        return {
            "AWS_ENDPOINT_URL": f"http://{_HOST}:{port or self.port}",
            "AWS_REGION": _REGION,
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def is_ready(self):
        with suppress(BotoCoreError, ClientError):
            with suppress(ClientError):
                self.client.create_bucket(Bucket="tests")
            return self.client.put_object(Bucket="tests", Key="ready", Body=secrets.token_bytes(4096))


class Prefix:
    """A folder of its own in the server's bucket. The command reaches it through `link`."""

    def __init__(self, server, link):
        self._client, self.link, self._key = server.client, link, secrets.token_hex(4)
        self.url, self.env = f"s3://tests/{self._key}", server.environment(link.port)
        self.direct = server.environment() | {"AWS_ALLOW_HTTP": "true"}

    def put(self, name, data):
        self._client.put_object(Bucket="tests", Key=f"{self._key}/{name}", Body=data)
        return f"{self.url}/{name}"

    def put_all(self, objects):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(self.put, objects, objects.values()))

    def get(self, name):
        return self._client.get_object(Bucket="tests", Key=f"{self._key}/{name}")["Body"].read()

    def delete(self, name):
        self._client.delete_object(Bucket="tests", Key=f"{self._key}/{name}")

    def names(self, under=""):
        pages = self._client.get_paginator("list_objects_v2").paginate(
            Bucket="tests", Prefix=f"{self._key}/{under}"
        )
        return [each["Key"].partition("/")[2] for page in pages for each in page.get("Contents", ())]

    def fetched(self):
        """The names of the objects that the command has asked for."""
        start = f"GET /tests/{self._key}/"
        return [each.removeprefix(start) for each in self.link.requests if each.startswith(start)]


@contextmanager
def running_s3():
    server = S3()
    with tempfile.TemporaryDirectory(prefix="seaweedfs-") as scratch:
        folder, login = Path(scratch), {"accessKey": server.key, "secretKey": server.secret}
        user = {"name": "tests", "credentials": [login], "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        ports = {server.port}
        while len(ports) < 8:
            ports.add(free_port())
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
        settings = dict(zip([*names, "s3.port.grpc"], ports - {server.port}, strict=True)) | {
            "dir": folder,
            "ip": _HOST,
            "ip.bind": _HOST,
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 16,
            "filer.localSocket": folder / "filer.sock",
            "s3": "true",
            "s3.port": server.port,
            "s3.port.iceberg": 0,
            "s3.localSocket": folder / "s3.sock",
            "s3.config": folder / "s3.json",
        }
        command = [weed_program(), "server", *(f"-{name}={value}" for name, value in settings.items())]
        with (folder / "server.log").open("wb") as log:
            environment = {"PATH": os.environ["PATH"], "HOME": scratch}
            process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env=environment)
        try:
            eventually(lambda: process.poll() is not None or server.is_ready(), 120)
            assert process.poll() is None, (folder / "server.log").read_text()[-3000:]
            yield server
        finally:
            process.kill()
            process.wait()
            for port in ports:  # No flag moves these.
                for socket in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                    socket.unlink()
