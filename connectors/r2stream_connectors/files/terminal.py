"""Results as a table for people to read."""

import math
import shutil
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import pyarrow as pa
from rich.cells import cell_len, set_cell_size

from r2stream.io import Sink, text_columns
from r2stream.text.names import printable

# In order of need: the last are dropped where the terminal is narrow.
_OPTIONAL = (
    "r2_within",
    "coverage",
    "r2_low",
    "r2_high",
    "window_start",
    "skill_low",
    "skill_high",
    "rmse",
    "bias",
)
_USUAL = (
    "n",
    "r2",
    "r2_low",
    "r2_high",
    "r2_within",
    "skill",
    "skill_low",
    "skill_high",
    "coverage",
    "rmse",
    "bias",
)
# With more columns than this, none were picked by --figures.
_MAX_PICKED = 20
_MAX_CELL = 40


def _cell(name: str, value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "–"
    if name == "coverage":
        return f"{value:.0%}"
    if isinstance(value, float):
        return f"{value:.4f}" if name.startswith(("r2", "skill")) and value > -1000 else f"{value:.5g}"
    if name.startswith("window") and isinstance(value, str):
        return value.replace("T", " ").replace(":00Z", "Z").replace(":00+", "+").replace(":00-", "-")
    return f"{value:,}" if isinstance(value, int) else printable(value)


def _note(status: str, skipped: int, provisional: bool) -> str:
    notes = [status.replace("_", " ")] * (status != "ok") + [f"{skipped:,} skipped"] * bool(skipped)
    return ", ".join(notes + ["provisional"] * provisional)


class TerminalSink(Sink):
    remembers = False
    streams = True

    def __init__(self) -> None:
        # The header waits for the first rows, which set these.
        self._widths: dict[str, int] = {}

    def write(self, results: pa.Table) -> None:
        if not results.num_rows:
            return
        values = dict(zip(results.column_names, text_columns(results), strict=True))
        by = results.column_names[: results.column_names.index("window_start")]
        bounds = ["window_start", "window_end"] * (values["window_end"].null_count == 0)
        picked = [name for name in list(values)[len(by) + 2 :] if name not in ("status", "provisional")]
        figures = picked if len(picked) <= _MAX_PICKED else [name for name in _USUAL if name in picked]
        shown = [*by, *bounds, *figures]
        cells = {name: [_cell(name, value) for value in values[name].to_pylist()] for name in shown}
        provisional = values["provisional"].to_pylist() if "provisional" in values else repeat(False)
        skipped = values["skipped"].to_pylist() if "skipped" in values else repeat(0)
        notes = map(_note, values["status"].to_pylist(), skipped, provisional, strict=False)
        cells["note"] = list(notes)
        if not self._widths:
            self._choose_widths(cells, may_drop=figures is not picked)
            self._print([printable(name) for name in self._widths], by)
        for row in zip(*(cells[name] for name in self._widths), strict=True):
            self._print(row, by)

    def _choose_widths(self, cells: dict[str, list[str]], *, may_drop: bool) -> None:
        for name, column in cells.items():
            self._widths[name] = min(max(7, len(name), *map(cell_len, column)), _MAX_CELL)
        for name in reversed(_OPTIONAL) if may_drop else ():
            if sum(self._widths.values()) + 2 * len(self._widths) > shutil.get_terminal_size().columns:
                self._widths.pop(name, None)

    def _print(self, row: Sequence[str], by: Sequence[str]) -> None:
        padded = [
            set_cell_size(text, max(width, cell_len(text))) if name in (*by, "note") else text.rjust(width)
            for text, (name, width) in zip(row, self._widths.items(), strict=True)
        ]
        print("  ".join(padded).rstrip())

    def publish(self, messages: Sequence[tuple[bytes | None, bytes]]) -> None:
        for _, value in messages:
            print(printable(value.decode()))

    def flush(self) -> None:
        print(end="", flush=True)
