"""The HTTP server, on a thread of its own."""

import ipaddress
import re
import socket
import threading
from collections.abc import Sequence
from typing import Self

import uvicorn

from r2stream.errors import InputError, log
from r2stream.serve.app import make_app
from r2stream.serve.monitors import Monitors, Served


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Server:
    def __init__(self, served: Sequence[Served], address: str, token: str | None, *, no_token: bool) -> None:
        match = re.fullmatch(r"(?:\[?([^\[\]]*?)\]?:)?([0-9]{1,5})", address)
        if not match or int(match[2]) > 65_535:
            raise InputError(f'--serve takes PORT or HOST:PORT, not "{address}"')
        host = match[1] or "127.0.0.1"
        if not (_is_loopback(host) or token or no_token):
            raise InputError(
                f"serving on {host} opens the data to the network. Set R2STREAM_TOKEN to a secret, or add --no-token"
            )
        self._monitors = Monitors(served)
        try:
            self._socket = socket.create_server(
                (host, int(match[2])), family=socket.AF_INET6 if ":" in host else socket.AF_INET
            )
        except OSError as error:
            self._monitors.close()
            raise InputError(f"cannot serve on {address}: {error.strerror}. Try another --serve") from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Without a token, only the Host header stops a web page from reaching us by DNS rebinding.
        checks_host = _is_loopback(host) and not token
        app = make_app(self._monitors, token, lambda name: not checks_host or _is_loopback(name))
        self._server = uvicorn.Server(
            uvicorn.Config(app, log_level="error", lifespan="off", ws="none", timeout_graceful_shutdown=2)
        )
        self._thread = threading.Thread(
            target=self._server.run, args=([self._socket],), name="r2stream-http", daemon=True
        )
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._socket.getsockname()[1]}/"

    def __enter__(self) -> Self:
        self._thread.start()
        log.info("the dashboard is at %s", self.url)
        return self

    def __exit__(self, *_: object) -> None:
        self._server.should_exit = True
        self._thread.join(5)
        self._monitors.close()
