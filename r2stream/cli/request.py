"""A command's flags, sorted into what the engine, the connectors and the server each take."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from r2stream.errors import InputError
from r2stream.io import Options, scheme_of
from r2stream.settings import Settings
from r2stream.text.conditions import by_field


@dataclass(frozen=True)
class Request:
    settings: Settings
    options: Mapping[str, Any] = field(repr=False)
    sources: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    out: tuple[str, ...] = ()
    state: Path | None = None
    rejects: Path | None = None
    serve: str | None = None
    no_token: bool = False
    token: str | None = field(default=None, repr=False)
    alert: tuple[str, ...] = ()
    alert_drift: bool = False
    alert_no_data: str | None = None
    alert_to: tuple[str, ...] = field(default=(), repr=False)

    @classmethod
    def of(cls, flags: Mapping[str, Any], config: Mapping[str, Any] | None) -> "Request":
        """`config` has what a config file may hold and a flag may not."""
        config = config or {}
        given: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in flags.items()
            if value not in (None, (), [])
        }
        given |= {name: Path(given[name]) for name in given.keys() & {"state", "rejects"}}
        given["out"] = tuple(dict.fromkeys(given.get("out", ["-"])))
        given["token"] = os.environ.get("R2STREAM_TOKEN") or config.get("token")
        if any("=" not in setting for setting in given.get("kafka", ())):
            raise InputError("--kafka takes NAME=VALUE")
        for name, values in by_field(given.get("kafka", ())).items():
            if len(set(values)) > 1:
                raise InputError(f"--kafka {name} takes one value, and was given {len(values)}. Keep one")
        given["kafka"] = config.get("kafka", {}) | dict(
            setting.split("=", 1) for setting in given.get("kafka", ())
        )
        written = [
            Path(url.removeprefix("file://"))
            for url in given["out"]
            if scheme_of(url) == "file" and url != "-"
        ]
        given["own_files"] = (*written, *(given[name] for name in ("state", "rejects") if name in given))
        if len({path.resolve() for path in given["own_files"]}) < len(given["own_files"]):
            raise InputError("--out, --state and --rejects must name different files")

        def part(kind: Any) -> dict[str, Any]:
            return {each.name: given[each.name] for each in fields(kind) if each.name in given}

        return cls(Settings.of(**part(Settings)), part(Options), **part(cls))

    @property
    def has_alerts(self) -> bool:
        return bool(self.alert or self.alert_drift or self.alert_no_data or self.alert_to)
