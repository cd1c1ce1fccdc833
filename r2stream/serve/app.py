"""Routes, and the checks in front of them."""

import hmac
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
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

from r2stream.errors import InputError, R2StreamError
from r2stream.serve.answers import Answers
from r2stream.serve.metrics import metrics_text
from r2stream.serve.views import VIEWS

_STATIC = Path(__file__).with_name("static")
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


def make_app(answers: Answers, token: str | None, is_allowed_host: Callable[[str], bool]) -> ASGIApp:
    def api(request: Request) -> Response:
        name, query = request.path_params["view"], request.query_params
        if name not in VIEWS:
            return _problem(404, f"the views are: {', '.join(VIEWS)}")
        view = VIEWS[name]
        body = answers.get(f"{name}?{query}", lambda history: msgspec.json.encode(view(history, query)))
        return Response(body, media_type="application/json")

    def metrics(_request: Request) -> Response:
        return Response(answers.get("metrics", metrics_text), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def healthz(_request: Request) -> Response:
        try:
            answers.check()
        except R2StreamError:
            return PlainTextResponse("the state cannot be read\n", 503)
        return PlainTextResponse("ok\n")

    plotly = find_spec("plotly")
    assert plotly and plotly.origin
    chart_library = Path(plotly.origin).parent / "package_data" / "plotly.min.js"
    routes = [
        Route("/", lambda _: FileResponse(_STATIC / "index.html")),
        Route("/plotly.js", GZipMiddleware(_OneFile(chart_library), compresslevel=1)),
        Route("/api/{view}", api),
        Route("/metrics", metrics),
        Route("/healthz", healthz),
        Mount("/static", StaticFiles(directory=_STATIC)),
    ]
    refuse = {
        R2StreamError: lambda _, error: _problem(400 if isinstance(error, InputError) else 503, str(error))
    }
    app = Starlette(routes=routes, exception_handlers=refuse)
    return _guarded(app, token, is_allowed_host)


class _OneFile(StaticFiles):
    """Serves one file at any path, with the validators that let a browser keep it."""

    def __init__(self, file: Path) -> None:
        super().__init__(directory=file.parent, follow_symlink=True)
        self._name = file.name

    def get_path(self, scope: Scope) -> str:
        return self._name
