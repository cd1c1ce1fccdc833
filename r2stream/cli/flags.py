"""Flags for the declared options."""

from collections import Counter
from pathlib import Path
from typing import Any

import click

from r2stream.alerts.options import AlertOptions
from r2stream.cli.config import merged_table, read_config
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


def named(name: str, **changes: Any) -> click.Option:
    own = _DECLARED[name]
    more: dict[str, Any] = {"is_flag": own.default is False or None, "multiple": own.default in ((), {})}
    if own.default == {}:
        more["callback"] = merged_table
    text = f"{own.help} Default: {own.default}." if own.default else own.help
    return flag(options.flag(name), own.metavar, text, **{**more, **own.more, **changes})


def having(traits: Is) -> list[click.Option]:
    return [named(name) for name, own in _DECLARED.items() if traits in own.traits]


def _load_config(context: click.Context, _flag: click.Parameter, path: str | None) -> None:
    """Its keys are the flags of `run`. Other commands take those that they have."""
    if path is None:
        return
    context.obj = config = read_config(path, RUN)
    # In a query these flags choose a view, and `out` would overwrite the run's.
    context.default_map = {} if context.command.name == "query" else config.values


_READ_FIRST = {"callback": _load_config, "is_eager": True, "expose_value": False}
CONFIG = flag("--config", "FILE.toml", "Take defaults from a file.", **_READ_FIRST)
SOURCES = click.Argument(["sources"], nargs=-1, metavar="SOURCE...")
STATE_FILE = click.Argument(["state"], type=Path)
RANGE = [
    flag("--since", "T", "From this time or row number."),
    flag("--until", "T", "Up to this time or row number."),
]
SEGMENTS = flag("--where", "F=VALUE", "Only these segments; with F!=VALUE, all but these.", multiple=True)
NARROWING = [
    SEGMENTS,
    *RANGE,
    flag("--last", "7d", "Only so long a range, up to the newest rows or --until."),
]
VIEW = [
    flag("--by", "F", "Keep only this segment field.", multiple=True),
    flag("--pooled", "", "Merge all segments.", is_flag=True),
    *NARROWING,
]
RUN = [SOURCES, *having(Is.PLAIN), CONFIG]
