"""The config file. Its keys are the flags of `run`, and each [[monitor]] table has them again."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from r2stream.errors import InputError

MAX_MONITORS = 200
_OF_THE_PROCESS = ("serve", "no_token", "token")


@dataclass(repr=False)
class Config:
    # As flags would give them.
    values: dict[str, Any] = field(default_factory=dict)
    # Of the options that are tables of NAME=VALUE.
    tables: dict[str, dict[str, Any]] = field(default_factory=dict)
    token: str | None = None
    monitors: Sequence[Config] = ()

    def flags_of(self, monitor: Config, given: Mapping[str, Any], context: click.Context) -> dict[str, Any]:
        """The command line wins, and then the monitor's own table."""
        found = dict(given)
        for parameter in context.command.params:
            name = parameter.name or ""
            is_typed = context.get_parameter_source(name) is ParameterSource.COMMANDLINE and given.get(name)
            if name in monitor.tables:
                shared = self.tables.get(name, {})
                typed = {key: value for key, value in given[name].items() if shared.get(key) != value}
                found[name] = shared | monitor.tables[name] | typed
            elif name in monitor.values and not is_typed:
                found[name] = parameter.type_cast_value(context, monitor.values[name])
        return found


def merged_table(
    context: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, Any]:
    """The flags' values over those of the config file's table."""
    if any("=" not in pair for pair in pairs):
        raise InputError(f"{parameter.opts[0]} takes NAME=VALUE")
    for name, count in Counter(pair.partition("=")[0] for pair in set(pairs)).items():
        if count > 1:
            raise InputError(f"{parameter.opts[0]} {name} takes one value, and was given {count}. Keep one")
    stored = context.ensure_object(Config).tables.get(parameter.name or "", {})
    return stored | dict(pair.split("=", 1) for pair in pairs)


def _as_flag(name: str, value: Any, parameter: click.Parameter, place: str) -> Any:
    if name == "outputs" and isinstance(value, list):
        value = ",".join(map(str, value))
    is_list = parameter.multiple or parameter.nargs == -1
    if isinstance(value, dict) or (isinstance(value, list) and not is_list):
        raise InputError(f'"{name}" in {place} takes {"a list" if is_list else "one value"}')
    values = [str(each) for each in (value if isinstance(value, list) else [value])]
    return values if is_list else values[0]


def _read_keys(keys: Mapping[str, Any], place: str, known: Sequence[click.Parameter]) -> Config:
    config, parameters = Config(), {parameter.name: parameter for parameter in known}
    for key, value in keys.items():
        name = key.replace("-", "_")
        if name not in parameters:
            advice = "Settings are named like the flags of `r2stream run`"
            raise InputError(f'unknown setting "{name}" in {place}. {advice}')
        if parameters[name].callback is not merged_table:
            config.values[name] = _as_flag(name, value, parameters[name], place)
        elif isinstance(value, dict):
            config.tables[name] = value
        else:
            raise InputError(f"{name} in {place} must be a table: [{name}]")
    return config


def _read_monitors(tables: Any, path: str, known: Sequence[click.Parameter]) -> list[Config]:
    if not (isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise InputError(f"each monitor in {path} starts with [[monitor]], in double brackets")
    if len(tables) > MAX_MONITORS:
        raise InputError(f"{path} has more than {MAX_MONITORS} monitors. Run them in several processes")
    for number, table in enumerate(tables, 1):
        if "name" not in table:
            raise InputError(f"monitor {number} in {path} has no name")
        for key in table:
            if key.replace("-", "_") in _OF_THE_PROCESS:
                raise InputError(f'"{key}" is for all monitors. Put it above the first [[monitor]] in {path}')
    return [_read_keys(table, f'monitor "{table["name"]}" of {path}', known) for table in tables]


def read_config(path: str, known: Sequence[click.Parameter]) -> Config:
    import tomllib

    try:
        keys = tomllib.loads(Path(path).read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    token, monitors = keys.pop("token", None), _read_monitors(keys.pop("monitor", []), path, known)
    config = _read_keys(keys, path, known)
    config.token, config.monitors = token, monitors
    return config
