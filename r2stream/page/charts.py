"""What all charts share. Each is a Plotly figure as plain data, which the page gives its theme."""

import html
from typing import Any

Chart = dict[str, Any]

COLORS = ("#3b74f0", "#e8790c", "#12a07b", "#c44fc0", "#8a6fe8", "#b08b12", "#0e9fc2", "#e0506e")
GREY, BAD, GOOD = "#8b93a1", "#dc4040", "#22a35a"


def faint(color: str, opacity: float) -> str:
    red, green, blue = bytes.fromhex(color[1:])
    return f"rgba({red},{green},{blue},{opacity})"


def plain(text: str, most: int = 48) -> str:
    """Plotly reads a few HTML tags in text, links among them. A long name keeps both its ends."""
    text = " ".join(text.split())
    short = text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"
    return html.escape(short, quote=False)


def chart(traces: list[dict[str, Any]], **layout: Any) -> Chart:
    for name in {"xaxis", "yaxis", *(name for name in layout if name.startswith(("xaxis", "yaxis")))}:
        layout[name] = {"automargin": True, "fixedrange": True} | layout.get(name, {})
    return {"data": traces, "layout": {"showlegend": False, "margin": dict.fromkeys("lrtb", 8)} | layout}
