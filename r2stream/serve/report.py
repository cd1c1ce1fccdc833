"""`r2stream report`: a monitor's page as one file, which needs no server and no network."""

import base64
import hashlib
import html
import re
from pathlib import Path

import msgspec

from r2stream.errors import InputError
from r2stream.page.question import Question
from r2stream.page.whole import whole_page
from r2stream.query.history import History, opened_history
from r2stream.serve.files import STATIC, chart_library


def _as_url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def _modules() -> str:
    """An import map. A module in a data: URL has no folder, so they name each other through it."""
    sources = {path.name: path.read_bytes().replace(b'from "./', b'from "') for path in STATIC.glob("*.js")}
    imports = {name: _as_url("text/javascript", source) for name, source in sources.items()}
    return msgspec.json.encode({"imports": imports}).decode()


def report_html(history: History, question: Question, name: str) -> str:
    """It is for passing on, so it has no record, id or feature of any one row."""
    page = whole_page(history, question)
    if not page["about"]["has_rows"] or not any(
        line["n"] or line["skipped"] for line in page["score"]["lines"]
    ):
        raise InputError(f"{history.database.name} has no scored rows there to report on")
    page["about"]["name"], page["health"], page["why"]["worst_rows"] = name, None, []
    data = msgspec.json.encode(page).decode().replace("<", "\\u003c")
    scripts = {
        "": chart_library().read_text("utf-8"),
        ' type="importmap"': _modules(),
        ' type="module"': 'import "report.js";',
    }
    hashes = (base64.b64encode(hashlib.sha256(text.encode()).digest()).decode() for text in scripts.values())
    allowed = " ".join(f"'sha256-{each}'" for each in hashes)
    policy = f"default-src 'none'; script-src data: {allowed}; style-src 'unsafe-inline'; img-src data:"
    head = (
        f'<meta http-equiv="Content-Security-Policy" content="{policy}" />',
        f"<title>{html.escape(name)}</title>",
        f'<link rel="icon" href="{_as_url("image/svg+xml", (STATIC / "icon.svg").read_bytes())}" />',
        f"<style>{(STATIC / 'style.css').read_text('utf-8')}</style>",
        f'<script type="application/json" id="data">{data}</script>',
        *(f"<script{attributes}>{text}</script>" for attributes, text in scripts.items()),
    )
    before, _, after = re.split(r"(?s)(<title>.*)(?=</head>)", (STATIC / "index.html").read_text("utf-8"))
    return "\n".join((before, *head, after.replace("<body>", '<body class="report">')))


def write_report(state: Path, question: Question, out: Path) -> None:
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out takes a file that ends in .html, not {out}")
    with opened_history(state) as history:
        text = report_html(history, question, history.settings.name or state.stem)
    out.write_text(text, "utf-8")
