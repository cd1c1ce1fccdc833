"""The run's own options, and a command's flags sorted into what the engine, the connectors and the run each take."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from r2stream.errors import InputError
from r2stream.io import connector_options, scheme_of
from r2stream.settings import Settings
from r2stream.text.options import declared, option, parsed


@dataclass(frozen=True, repr=False)
class Request:
    settings: Settings
    options: Mapping[str, Any]
    sources: tuple[str, ...] = ()
    token: str | None = None
    labels: tuple[str, ...] = option(
        (), "Where the true values come from, if not with the predictions.", "SOURCE"
    )
    state: Path | None = option(None, "Resume from, and keep everything in, this file.", "FILE", type=Path)
    out: tuple[str, ...] = option(
        (), "- (the default), FILE.jsonl|csv|parquet, or kafka://HOST:PORT/TOPIC.", "SINK"
    )
    rejects: Path | None = option(
        None, "Keep each skipped record, with its place and cause, as JSON Lines.", "FILE", type=Path
    )
    serve: str | None = option(None, "Serve the dashboard, the JSON API and /metrics.", "[HOST:]PORT")
    no_token: bool = option(False, "Serve beyond this machine without R2STREAM_TOKEN.")
    alert: tuple[str, ...] = option(
        (), "Alert when a figure crosses a line, as in 'r2<0.8' or 'mae>6'.", "RULE"
    )
    alert_drift: bool = option(False, "Alert when R² falls further than it usually varies.")
    alert_no_data: str | None = option(
        None, "Alert after this long without rows. Default: a window, at least 5m.", "10m"
    )
    alert_to: tuple[str, ...] = option(
        (), "Also send alerts to a webhook, a topic, chat or email.", "URL", envvar="R2STREAM_ALERT_TO"
    )

    @classmethod
    def of(cls, flags: Mapping[str, Any], config: Mapping[str, Any] | None) -> "Request":
        """`config` has what a config file may hold and a flag may not."""
        given = {name: value for name, value in flags.items() if value not in (None, ())}
        given["out"] = tuple(dict.fromkeys(given.get("out", ["-"])))
        given["token"] = os.environ.get("R2STREAM_TOKEN") or (config or {}).get("token")
        written = [
            url.removeprefix("file://") for url in given["out"] if scheme_of(url) == "file" and url != "-"
        ]
        own_files = (*map(Path, written), *(given[name] for name in ("state", "rejects") if name in given))
        if len({path.resolve() for path in own_files}) < len(own_files):
            raise InputError("--out, --state and --rejects must name different files")
        settings = Settings.of(**{name: given.get(name) for name in declared(Settings)})
        options = {name: given[name] for name in given.keys() & connector_options()}
        return cls(settings, options | {"own_files": own_files}, **parsed(cls, given))

    @property
    def has_alerts(self) -> bool:
        return bool(self.alert or self.alert_drift or self.alert_no_data or self.alert_to)
