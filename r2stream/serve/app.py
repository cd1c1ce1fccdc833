"""Routes, and the checks in front of them."""

import hmac
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from r2stream.errors import InputError, R2StreamError, StateError
from r2stream.page.question import Question
from r2stream.serve.files import STATIC, chart_library
from r2stream.serve.metrics import metrics_text
from r2stream.serve.monitors import Monitors, NoSuchMonitor, Served
from r2stream.serve.views import VIEWS

_HEADERS = {
    # Plotly styles its charts inline, and needs no inline script.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def _problem(status: int, message: str) -> Response:
    return JSONResponse({"error": message}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)


def _refusal(status: int, _request: Request, error: Exception) -> Response:
    return _problem(status, str(error))


def _guarded(app: ASGIApp, token: str | None, is_allowed_host: Callable[[str], bool]) -> ASGIApp:
    def refusal(scope: Scope) -> Response | None:
        headers, path = Headers(scope=scope), scope["path"]
        try:
            host = urlsplit(f"//{headers.get('host', '')}").hostname or ""
        except ValueError:
            host = ""
        if not is_allowed_host(host):
            return _problem(400, "this server answers only to localhost. Behind a proxy, set R2STREAM_TOKEN")
        is_public = path in ("/", "/healthz", "/plotly.js") or path.startswith("/static/")
        sent = headers.get("authorization", "").encode("latin-1")
        if token and not is_public and not hmac.compare_digest(sent, f"Bearer {token}".encode()):
            return _problem(401, "send the token as: Authorization: Bearer TOKEN")
        return None

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await (refusal(scope) or app)(scope, receive, send_with_headers)

    return guarded


def _json(body: Any) -> Response:
    return Response(msgspec.json.encode(body), media_type="application/json")


def _page(monitors: Monitors, served: Served, request: Request) -> dict[str, Any]:
    """With what only the process knows. A monitor that has failed may have no state to show."""
    question = Question.of(request.query_params.multi_items())
    own = {"name": served.name, "monitors": len(monitors.all)}
    try:
        page = monitors.ask(
            served, f"view?{request.query_params}", lambda history: VIEWS["view"](history, question)
        )
    except StateError as error:
        return own | {"standing": monitors.with_failure(served, error)}
    return own | page | {"standing": monitors.with_failure(served, page["standing"])}


def make_app(monitors: Monitors, token: str | None, is_allowed_host: Callable[[str], bool]) -> ASGIApp:
    def api(request: Request) -> Response:
        name, query = request.path_params["view"], request.query_params
        if name == "monitors":
            return _json({"monitors": monitors.overview()})
        if name not in VIEWS:
            return _problem(404, f"the views are: monitors, {', '.join(VIEWS)}")
        served = monitors.named(query.get("monitor"))
        if name == "view":
            return _json(_page(monitors, served, request))
        question = Question.of(query.multi_items())
        return _json(monitors.ask(served, f"{name}?{query}", lambda history: VIEWS[name](history, question)))

    def metrics(_request: Request) -> Response:
        return Response(metrics_text(monitors), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def healthz(_request: Request) -> Response:
        if not monitors.can_any_be_read():
            return PlainTextResponse("the state cannot be read\n", 503)
        return PlainTextResponse("ok\n")

    routes = [
        Route("/", lambda _: FileResponse(STATIC / "index.html")),
        Route("/plotly.js", GZipMiddleware(_OneFile(chart_library()), compresslevel=1)),
        Route("/api/{view}", api),
        Route("/metrics", metrics),
        Route("/healthz", healthz),
        Mount("/static", StaticFiles(directory=STATIC)),
    ]
    statuses = {NoSuchMonitor: 404, InputError: 400, R2StreamError: 503}
    refuse = {kind: partial(_refusal, status) for kind, status in statuses.items()}
    app = Starlette(routes=routes, exception_handlers=refuse)
    return _guarded(app, token, is_allowed_host)


class _OneFile(StaticFiles):
    """Serves one file at any path, with the validators that let a browser keep it."""

    def __init__(self, file: Path) -> None:
        super().__init__(directory=file.parent, follow_symlink=True)
        self._name = file.name

    def get_path(self, scope: Scope) -> str:
        return self._name
