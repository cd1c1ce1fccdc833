"""The commands that read a state file: `query`, `explain`, `compare` and `serve`."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from r2stream.cli.console import say, show_rows
from r2stream.cli.host import wait_for_stop_signal
from r2stream.cli.request import Request
from r2stream.cli.run import gates_of, opened_sinks
from r2stream.errors import InputError
from r2stream.query.history import opened_history
from r2stream.query.views import View, query
from r2stream.settings import Settings
from r2stream.text.names import printable


def take_view(given: dict[str, Any]) -> View:
    """Removes its flags, some of which mean something else to a run."""
    own = {field.name: given.pop(field.name, None) or None for field in fields(View)}
    if given.pop("pooled"):
        if own["by"]:
            raise InputError("give --by or --pooled, not both")
        own["by"] = ()
    return View(**own)


def write_query(request: Request, view: View) -> None:
    assert request.state
    with opened_history(request.state) as history, opened_sinks(request) as sinks:
        by, figures = history.grouping(view.by).segments.by, Settings.of(figures=view.figures).figures
        gates = gates_of(request, replace(history.settings, by=by, figures=figures))
        rows = 0
        for number, table in enumerate(query(history, view)):
            rows += table.num_rows
            for sink in (*sinks, *gates):
                if number == 0:
                    sink.start(continuous=False)
                sink.write(table)
                sink.flush()
    if not rows and view != View():
        say("no results: no rows meet --where in that range, or no whole window fits in it")
    for gate in gates:
        gate.check()


def _rounded(row: dict[str, Any]) -> dict[str, Any]:
    return {key: f"{value:.4g}" if isinstance(value, float) else value for key, value in row.items()}


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    select, features = row.pop("select"), row.pop("features", {})
    listed = ", ".join(f"{name}={value}" for name, value in features.items() if value is not None)
    return dict(select) | _rounded(row) | ({"features": listed} if features else {})


def write_explanation(state: Path, where: Sequence[str], **bounds: str | None) -> None:
    from r2stream.query.explain import explain

    with opened_history(state) as history:
        found = explain(history, where, **bounds)
    if not sys.stdout.isatty():
        show_rows([found])
        return
    for name in ("period", "reference"):
        print(f"{name.title():<10} {found[name]['start']} to {found[name]['end']}, {found[name]['n']:,} rows")
    print(f"\n{printable(found['sentence'])}")
    for title, name in (("Change in mean squared error", "segments"), ("Largest errors", "worst_rows")):
        if found[name]:
            print(f"\n{title}")
            show_rows([_flat(row) for row in found[name]])


def write_comparison(state: Path, view: View) -> None:
    from r2stream.query.verdict_text import comparison_rows

    with opened_history(state) as history:
        rows = comparison_rows(history, view)
    if not rows:
        raise InputError(f"{state} has no scored rows{' there' * (view != View())} to compare")
    if not sys.stdout.isatty():
        show_rows(rows)
        return
    if rows[0]["window_start"] is not None:
        print(f"From {rows[0]['window_start']} to {rows[0]['window_end']}\n")
    print("\n\n".join(printable(row["sentence"]) for row in rows if row["sentence"]))
    if segments := [row for row in rows if row["scope"] == "segment"]:
        print()
        show_rows(
            [
                _rounded(
                    {
                        name: row[name]
                        for name in row
                        if name not in ("scope", "sentence", "window_start", "window_end")
                    }
                )
                for row in segments
            ]
        )


def serve_states(names: Mapping[str, str | None], request: Request) -> None:
    """`names` has each state file, with any name that the config gives it."""
    from r2stream.serve.monitors import Served
    from r2stream.serve.server import Server

    assert request.serve
    if not names:
        raise InputError("name a STATE file to serve")
    served = [Served(*each) for each in names.items()]
    wait_for_stop_signal(Server(served, request.serve, request.token, no_token=request.no_token))
