"""The run's own options, and a command's flags sorted into what the engine, the connectors and the run each take."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from r2stream.alerts.options import AlertOptions
from r2stream.errors import InputError
from r2stream.io import connector_options, scheme_of
from r2stream.settings import Settings
from r2stream.text.options import declared, option, parsed


@dataclass(frozen=True, repr=False)
class Request:
    settings: Settings
    options: Mapping[str, Any]
    alerts: AlertOptions
    sources: tuple[str, ...] = ()
    token: str | None = None
    labels: tuple[str, ...] = option(
        (), "Where the true values come from, if not with the predictions.", "SOURCE"
    )
    state: Path | None = option(None, "Resume from, and keep everything in, this file.", "FILE", type=Path)
    out: tuple[str, ...] = option(
        (), "- (the default), FILE.jsonl|csv|parquet, also in s3://, or kafka://HOST:PORT/TOPIC.", "SINK"
    )
    rejects: Path | None = option(
        None, "Keep each skipped record, with its place and cause, as JSON Lines.", "FILE", type=Path
    )
    serve: str | None = option(None, "Serve the dashboard, the JSON API and /metrics.", "[HOST:]PORT")
    no_token: bool = option(False, "Serve beyond this machine without R2STREAM_TOKEN.")
    fail_if: tuple[str, ...] = option((), "Exit 3 if a result is past this line, or undefined.", "RULE")

    @classmethod
    def of(cls, flags: Mapping[str, Any], token: str | None = None, out: Sequence[str] = ("-",)) -> Request:
        """The last two are defaults."""
        given = {name: value for name, value in flags.items() if value not in (None, ())}
        given["out"] = tuple(dict.fromkeys(given.get("out", out)))
        given["token"] = os.environ.get("R2STREAM_TOKEN") or token
        written = [
            url.removeprefix("file://") for url in given["out"] if scheme_of(url) == "file" and url != "-"
        ]
        own_files = (*map(Path, written), *(given[name] for name in ("state", "rejects") if name in given))
        if len({path.resolve() for path in own_files}) < len(own_files):
            raise InputError("--out, --state and --rejects must name different files")
        own_urls = [url for url in given["out"] if scheme_of(url) != "file"]
        settings = Settings.of(**{name: given.get(name) for name in declared(Settings)})
        options = {name: given[name] for name in given.keys() & connector_options()}
        return cls(
            settings,
            options | {"own_files": (*own_files, *own_urls)},
            AlertOptions(**parsed(AlertOptions, given)),
            **parsed(cls, given),
        )
