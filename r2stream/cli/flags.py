"""Flags for the declared options, and the config file that gives them defaults."""

from collections import Counter
from pathlib import Path
from typing import Any

import click

from r2stream.alerts.options import AlertOptions
from r2stream.cli.request import Request
from r2stream.errors import InputError
from r2stream.io import connector_options
from r2stream.settings import Settings
from r2stream.text import options
from r2stream.text.options import Is

_DECLARED = options.declared(Settings) | options.declared(Request) | options.declared(AlertOptions)
_DECLARED |= connector_options() | _DECLARED  # No connector takes over a flag of ours.


class Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """click would keep the last of two values, and drop the first without a word."""
        for given, count in Counter(self.make_parser(ctx).parse_args(list(args))[2]).items():
            if count > 1 and isinstance(given, click.Option) and not (given.multiple or given.is_flag):
                raise InputError(f"{given.opts[0]} takes one value, and was given {count} times. Keep one")
        return super().parse_args(ctx, args)


def flag(name: str, metavar: str, text: str, **more: Any) -> click.Option:
    return click.Option([name], metavar=metavar, help=text + " Repeats." * more.get("multiple", 0), **more)


def _table(context: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    """The flags' values over those of the config file's table."""
    if any("=" not in pair for pair in pairs):
        raise InputError(f"{parameter.opts[0]} takes NAME=VALUE")
    for name, count in Counter(pair.partition("=")[0] for pair in set(pairs)).items():
        if count > 1:
            raise InputError(f"{parameter.opts[0]} {name} takes one value, and was given {count}. Keep one")
    return {**(context.obj or {}).get(parameter.name, {}), **dict(pair.split("=", 1) for pair in pairs)}


def named(name: str, **changes: Any) -> click.Option:
    own = _DECLARED[name]
    more: dict[str, Any] = {"is_flag": own.default is False or None, "multiple": own.default in ((), {})}
    if own.default == {}:
        more["callback"] = _table
    text = f"{own.help} Default: {own.default}." if own.default else own.help
    return flag(options.flag(name), own.metavar, text, **{**more, **own.more, **changes})


def having(traits: Is) -> list[click.Option]:
    return [named(name) for name, own in _DECLARED.items() if traits in own.traits]


def _load_config(context: click.Context, _flag: click.Parameter, path: str | None) -> None:
    """Its keys are the flags of `run`. Other commands take those that they have."""
    if path is None:
        return
    import tomllib

    try:
        keys = tomllib.loads(Path(path).read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    config = {name.replace("-", "_"): value for name, value in keys.items()}
    context.obj = {name: config.pop(name, {}) for name, own in _DECLARED.items() if own.default == {}}
    for name, table in context.obj.items():
        if not isinstance(table, dict):
            raise InputError(f"{name} in {path} must be a table: [{name}]")
    context.obj["token"] = config.pop("token", None)
    known = {parameter.name: parameter for parameter in RUN}
    for name, value in config.items():
        if name not in known:
            advice = "Settings are named like the flags of `r2stream run`"
            raise InputError(f'unknown setting "{name}" in {path}. {advice}')
        if name == "outputs" and isinstance(value, list):
            value = ",".join(map(str, value))
        is_list = known[name].multiple or known[name].nargs == -1
        if isinstance(value, dict) or (isinstance(value, list) and not is_list):
            raise InputError(f'"{name}" in {path} takes {"a list" if is_list else "one value"}')
        values = [str(each) for each in (value if isinstance(value, list) else [value])]
        config[name] = values if is_list else values[0]
    # In a query these flags choose a view, and `out` would overwrite the run's.
    context.default_map = {} if context.command.name == "query" else config


_READ_FIRST = {"callback": _load_config, "is_eager": True, "expose_value": False}
CONFIG = flag("--config", "FILE.toml", "Take defaults from a file.", **_READ_FIRST)
SOURCES = click.Argument(["sources"], nargs=-1, metavar="SOURCE...")
STATE_FILE = click.Argument(["state"], type=Path)
RANGE = [
    flag("--since", "T", "From this time or row number."),
    flag("--until", "T", "Up to this time or row number."),
]
SEGMENTS = flag("--where", "F=VALUE", "Only these segments; with F!=VALUE, all but these.", multiple=True)
VIEW = [
    flag("--by", "F", "Keep only this segment field.", multiple=True),
    flag("--pooled", "", "Merge all segments.", is_flag=True),
    SEGMENTS,
    *RANGE,
    flag("--last", "7d", "Only so long a range, up to the newest rows or --until."),
]
RUN = [SOURCES, *having(Is.PLAIN), CONFIG]
