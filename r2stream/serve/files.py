"""Where the page's files are."""

from importlib.util import find_spec
from pathlib import Path

STATIC = Path(__file__).with_name("static")


def chart_library() -> Path:
    plotly = find_spec("plotly")
    assert plotly and plotly.origin
    return Path(plotly.origin).parent / "package_data" / "plotly.min.js"
