"""The commands."""

from pathlib import Path
from typing import Any

import click

from r2stream.cli import flags
from r2stream.cli.config import Config
from r2stream.cli.flags import flag
from r2stream.cli.request import Request
from r2stream.errors import InputError, log, without_secrets
from r2stream.text.options import Is

_SERVING = [flags.named("serve", default="8080", show_default=True), flags.named("no_token")]


def _request(given: dict[str, Any]) -> Request:
    return Request.of(given, click.get_current_context().ensure_object(Config).token)


def _of_each_monitor(given: dict[str, Any]) -> list[Request]:
    context, requests = click.get_current_context(), []
    config = context.ensure_object(Config)
    for name in ("sources", "labels") if config.monitors else ():
        if given[name] and context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
            raise InputError(
                f"every monitor would read {without_secrets(given[name][0])}. Put {name} in its [[monitor]] table"
            )
    for monitor in config.monitors:
        try:
            requests.append(Request.of(config.flags_of(monitor, given, context), config.token, out=()))
        except (InputError, click.BadParameter) as error:
            raise InputError(f'monitor "{monitor.values["name"]}": {error}') from None
    return requests


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="r2stream")
def app() -> None:
    """Live, exact R² for deployed regression models."""


app.command_class = flags.Command


@app.command(params=flags.RUN)
def run(**given: Any) -> None:
    """Score predictions from files, a pipe, Kafka or a database.

    SOURCE is a file, a folder, a glob, a Delta table, - (stdin), s3://BUCKET/PATH, kafka://HOST:PORT/TOPIC,
    or postgresql://USER@HOST/DATABASE.
    """
    if requests := _of_each_monitor(given):
        from r2stream.cli.team import run_team

        run_team(requests)
        return
    from r2stream.cli.host import Alone
    from r2stream.cli.run import run_monitor

    request = _request(given)
    run_monitor(request, Alone(request))


@app.command(
    params=[
        flags.SOURCES,
        flag("--rows", "N", "How many to show.", type=click.IntRange(1), default=10),
        *flags.having(Is.PEEKED),
        flags.CONFIG,
    ]
)
def peek(rows: int, **given: Any) -> None:
    """Show how the first records are read, or why not."""
    from r2stream.cli.peek import peek_at

    peek_at(_request(given), rows)


@app.command(
    params=[
        flags.STATE_FILE,
        flag("--window", "W", "Any multiple of the step. Default: the whole range."),
        flag("--step", "S", "How far apart windows start, such as 1d, 1w or 1mo. Default: the stored step."),
        *flags.VIEW,
        flags.named("figures"),
        flags.named("out"),
        flags.named("fail_if"),
        *flags.having(Is.FOR_SINKS),
        flags.CONFIG,
    ]
)
def query(**given: Any) -> None:
    """Read windows from a state file."""
    from r2stream.cli.reading import take_view, write_query

    view = take_view(given)
    write_query(_request(given), view)


@app.command(
    params=[
        flags.STATE_FILE,
        *flags.RANGE,
        flag("--reference-since", "T", "Compare with the period from here."),
        flag("--reference-until", "T", "Compare with the period up to here."),
        flags.SEGMENTS,
    ]
)
def explain(state: Path, where: tuple[str, ...], **bounds: str | None) -> None:
    """Say why R² moved.

    By default, in the newest window against the 24 before it.
    """
    from r2stream.cli.reading import write_explanation

    write_explanation(state, where, **bounds)


@app.command(params=[flags.STATE_FILE, *flags.VIEW])
def compare(state: Path, **given: Any) -> None:
    """Say whether each model beats its baseline, and the first of several.

    A verdict holds however often you look.
    """
    from r2stream.cli.reading import take_view, write_comparison

    write_comparison(state, take_view(given))


@app.command(params=[click.Argument(["states"], nargs=-1, metavar="STATE..."), *_SERVING, flags.CONFIG])
def serve(states: tuple[str, ...], **given: Any) -> None:
    """Serve the dashboard from state files, or from those of --config."""
    from r2stream.cli.reading import serve_states

    config = click.get_current_context().ensure_object(Config)
    tables = [{"state": state} for state in states] or [each.values for each in config.monitors or [config]]
    for table in tables:
        if "name" in table and "state" not in table:
            log.warning('monitor "%s" has no state, so only its own process can show it', table["name"])
    serve_states({table["state"]: table.get("name") for table in tables if "state" in table}, _request(given))


@app.command(
    params=[
        flags.STATE_FILE,
        flag("--out", "FILE.html", "The file to write.", type=Path, required=True),
        flag(
            "--figure", "F", "r2 (the default), skill, rmse, mae, wape, bias, pred_mean or n.", default="r2"
        ),
        flag("--window", "W", "Any multiple of the step. Default: the monitor's."),
        *flags.NARROWING,
        flag("--timezone", "TZ", "The zone to show times in. Default: the monitor's."),
    ]
)
def report(state: Path, out: Path, timezone: str | None, last: str | None, **given: Any) -> None:
    """Write the dashboard as one file that needs no server."""
    from r2stream.page.question import Question
    from r2stream.serve.report import write_report

    write_report(state, Question(zone=timezone, last=last or "all", limit=15, **given), out)


@app.command(
    params=[
        click.Argument(["inputs"], nargs=-1, required=True, metavar="STATE..."),
        flag("--state", "FILE", "The file to merge them into.", required=True),
    ]
)
def merge(inputs: tuple[str, ...], state: str) -> None:
    """Combine the state files of several monitors.

    Merging one again replaces what it gave before.
    """
    from r2stream.run.merge import merge_states

    merge_states(inputs, state)


@app.command(
    params=[
        flags.STATE_FILE,
        click.Argument(["files"], nargs=-1, required=True, metavar="FILE..."),
        flag("--partly", "", "If some of its rows have expired, take back the rest.", is_flag=True),
        flag("--replaced", "", "Take back what is left of the version that it replaced.", is_flag=True),
        flag("--every-version", "", "Take back all that was ever read under its name.", is_flag=True),
    ]
)
def forget(state: Path, files: tuple[str, ...], partly: bool, replaced: bool, every_version: bool) -> None:
    """Take back a file of labels or predictions that a join has read.

    Earlier labels apply again. The next run sends the windows that changed.
    """
    from r2stream.cli.console import say
    from r2stream.run.forget import forget_files

    versions = slice(int(replaced), None if every_version else 1 + replaced)
    for line in forget_files(state, files, versions, partly=partly):
        say(line)


@app.command(
    params=[
        *_SERVING,
        flag("--out", "kafka://HOST:PORT[/TOPIC]", "Only publish: to TOPIC (predictions) and to outcomes."),
        *flags.having(Is.FOR_SINKS),
    ]
)
def demo(out: str | None, **given: Any) -> None:
    """Watch several monitors: one goes wrong, and a challenger wins."""
    from r2stream.cli.demo import publish_demo, run_demo

    if out:
        publish_demo(_request(given), out)
    else:
        run_demo(_request(given))


@app.command("compile")
def compile_kernels() -> None:
    """Compile ahead of first use, as for an image."""
    from r2stream.api import monitor  # noqa: F401 - importing a module declares its kernels
    from r2stream.cli.console import say
    from r2stream.io import load_connector
    from r2stream.jit import compile_imported

    for url in ("-", "kafka://"):
        load_connector("source", url)
    say(f"{compile_imported()} kernels are ready")
