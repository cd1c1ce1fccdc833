"""The commands and their flags."""

from pathlib import Path
from typing import Annotated

import typer

from r2stream.cli import flags as f

app = typer.Typer(
    help="Live, exact R² for deployed regression models.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("r2stream"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command()
def run(
    context: typer.Context,
    sources: f.Sources = None,
    y_true: f.YTrue = None,
    y_pred: f.YPred = None,
    weight: f.Weight = None,
    time: f.Time = None,
    by: f.By = None,
    where: f.Where = None,
    window: f.Window = None,
    step: f.Step = None,
    labels: f.Labels = None,
    id: f.Id = None,
    label_id: f.LabelId = None,
    label_time: f.LabelTime = None,
    label_where: f.LabelWhere = None,
    max_delay: f.MaxDelay = None,
    mature_after: f.MatureAfter = None,
    state: f.State = None,
    retain: f.Retain = None,
    out: f.Out = None,
    rejects: f.Rejects = None,
    serve: f.Serve = None,
    no_token: f.NoToken = False,
    alert: f.Alert = None,
    alert_drift: f.AlertDrift = False,
    alert_no_data: f.AlertNoData = None,
    alert_to: f.AlertTo = None,
    drain: f.Drain = False,
    follow: f.Follow = False,
    start: f.Start = "earliest",
    group: f.Group = None,
    accept_loss: f.AcceptLoss = False,
    kafka: f.Kafka = None,
    registry: f.Registry = None,
    schema: f.Schema = None,
    timezone: f.Timezone = None,
    time_format: f.TimeFormat = None,
    decimal: f.Decimal = None,
    encoding: f.Encoding = "utf-8",
    n_features: f.NFeatures = None,
    max_segments: f.MaxSegments = None,
    config: f.Config = None,
) -> None:
    """Score predictions from files, a pipe or Kafka."""
    from r2stream.cli.request import Request
    from r2stream.cli.run import run_monitor

    run_monitor(Request.of(context.params, context.obj))


@app.command()
def peek(
    context: typer.Context,
    sources: f.Sources = None,
    y_true: f.YTrue = None,
    y_pred: f.YPred = None,
    weight: f.Weight = None,
    time: f.Time = None,
    by: f.By = None,
    where: f.Where = None,
    id: f.Id = None,
    start: f.Start = "earliest",
    kafka: f.Kafka = None,
    registry: f.Registry = None,
    schema: f.Schema = None,
    timezone: f.Timezone = None,
    time_format: f.TimeFormat = None,
    decimal: f.Decimal = None,
    encoding: f.Encoding = "utf-8",
    rows: Annotated[int, typer.Option(metavar="N", min=1, help="How many records to show.")] = 10,
    config: f.Config = None,
) -> None:
    """Show how the first records are read, and why any would be rejected."""
    from r2stream.cli.peek import peek_at
    from r2stream.cli.request import Request

    peek_at(Request.of(context.params, context.obj), rows)


@app.command()
def query(
    context: typer.Context,
    state: f.StateFile,
    window: Annotated[
        f.Text, typer.Option(metavar="W", help="Any multiple of the step. Default: the whole range.")
    ] = None,
    by: Annotated[f.Texts, typer.Option(metavar="F", help="Keep only this segment field. Repeats.")] = None,
    pooled: Annotated[bool, typer.Option("--pooled", help="Merge all segments.")] = False,
    since: f.Since = None,
    until: f.Until = None,
    out: f.Out = None,
    kafka: f.Kafka = None,
    config: f.Config = None,
) -> None:
    """Read windows from a state file."""
    from r2stream.cli.reading import write_query
    from r2stream.cli.request import Request

    write_query(Request.of(context.params, context.obj), window, by, pooled=pooled, since=since, until=until)


@app.command()
def explain(
    state: f.StateFile,
    since: f.Since = None,
    until: f.Until = None,
    reference_since: Annotated[
        f.Text, typer.Option(metavar="T", help="Compare with the period from here.")
    ] = None,
    reference_until: Annotated[
        f.Text, typer.Option(metavar="T", help="Compare with the period up to here.")
    ] = None,
    where: Annotated[f.Texts, typer.Option(metavar="F=VALUE", help="Only these segments. Repeats.")] = None,
) -> None:
    """Say why R² moved. By default, the newest window against the 24 before it."""
    from r2stream.cli.reading import write_explanation

    write_explanation(
        state,
        where or [],
        since=since,
        until=until,
        reference_since=reference_since,
        reference_until=reference_until,
    )


@app.command()
def serve(
    context: typer.Context,
    state: f.StateFile,
    serve: f.Serve = "8080",
    no_token: f.NoToken = False,
    config: f.Config = None,
) -> None:
    """Serve the dashboard, the JSON API and /metrics from a state file."""
    from r2stream.cli.reading import serve_state
    from r2stream.cli.request import Request

    serve_state(Request.of(context.params, context.obj))


@app.command()
def merge(
    inputs: Annotated[
        list[Path], typer.Argument(metavar="STATE...", help="The state files of several monitors.")
    ],
    state: Annotated[Path, typer.Option(metavar="FILE", help="The file to merge them into.")],
) -> None:
    """Combine state files. Merging one again replaces what it gave before."""
    from r2stream.engine.merge import merge_states

    merge_states(inputs, state)


@app.command()
def demo(
    context: typer.Context,
    serve: f.Serve = "8080",
    no_token: f.NoToken = False,
    out: Annotated[
        f.Text,
        typer.Option(
            metavar="kafka://HOST:PORT[/TOPIC]", help="Only publish: to TOPIC (predictions) and to outcomes."
        ),
    ] = None,
    kafka: f.Kafka = None,
) -> None:
    """Watch two River models on a made-up stream, in which one segment drifts."""
    from r2stream.cli.demo import run_demo
    from r2stream.cli.request import Request

    run_demo(Request.of(context.params | {"out": None}, context.obj), out)
