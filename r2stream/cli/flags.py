"""The flags, each described once, and the config file that gives them defaults."""

from pathlib import Path
from typing import Annotated, Any

import typer

from r2stream.errors import InputError


def _flag(metavar: str | None, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False, **more)


def _load_config(context: typer.Context, path: Path | None) -> Path | None:
    """Its keys are the flags of `run`. Other commands take those that they have."""
    if path is None:
        return None
    import tomllib

    try:
        config = {
            name.replace("-", "_"): value
            for name, value in tomllib.loads(path.read_text("utf-8-sig")).items()
        }
    except (tomllib.TOMLDecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    root: Any = context.find_root().command
    known = {parameter.name: parameter for parameter in root.commands["run"].params}
    context.obj = {"kafka": config.pop("kafka", {}), "token": config.pop("token", None)}
    if not isinstance(context.obj["kafka"], dict):
        raise InputError(f"kafka in {path} must be a table: [kafka]")
    for name, value in config.items():
        if name not in known:
            raise InputError(
                f'unknown setting "{name}" in {path}. Settings are named like the flags of `r2stream run`'
            )
        is_list = known[name].multiple or known[name].nargs == -1
        if isinstance(value, dict) or (isinstance(value, list) and not is_list):
            raise InputError(f'"{name}" in {path} takes {"a list" if is_list else "one value"}')
        values = [
            each if isinstance(each, bool) else str(each)
            for each in (value if isinstance(value, list) else [value])
        ]
        config[name] = values if is_list else values[0]
    if context.command.name in (
        "query",
        "explain",
    ):  # There these choose a view, and `out` would overwrite the run's.
        config = {}
    context.default_map = config
    return path


Text = str | None
Texts = list[str] | None

Sources = Annotated[
    Texts,
    typer.Argument(metavar="SOURCE...", help="A file, folder, glob, - (stdin), or kafka://HOST:PORT/TOPIC."),
]
StateFile = Annotated[Path, typer.Argument(metavar="STATE", help="A state file from `run --state`.")]
Config = Annotated[
    Path | None,
    _flag("FILE.toml", "Take defaults for these flags from a file.", callback=_load_config, is_eager=True),
]

YTrue = Annotated[
    Text, _flag("F", "The true value's field, or a path such as outputs[0].data. Default: y_true.")
]
YPred = Annotated[Text, _flag("F", "The prediction's field. Default: y_pred.")]
Weight = Annotated[Text, _flag("F", "Each row's weight.")]
Time = Annotated[Text, _flag("F", "Each row's time. Kafka's default is the record's own.")]
By = Annotated[Texts, _flag("F", "Score each value of this field apart. Repeats.")]
Where = Annotated[Texts, _flag("F=VALUE", "Read only these records. Repeats.")]
Timezone = Annotated[
    Text, _flag("TZ", "The zone of times that name none, and of day-long steps. Default: UTC.")
]
TimeFormat = Annotated[Text, _flag("FORMAT", "Settle doubtful times: dmy, mdy, ymd, s, ms, us, ns or excel.")]
Decimal = Annotated[Text, _flag("MARK", "Settle doubtful numbers: the decimal mark is . or ,")]
Encoding = Annotated[str, _flag("NAME", "The encoding of text files. Default: utf-8.")]

Window = Annotated[
    Text, _flag("1h|1000", "A time, or a number of rows. Default: all of a file; 1h by 1m on Kafka.")
]
Step = Annotated[Text, _flag("1m|100", "How far apart windows start. Default: the window.")]
NFeatures = Annotated[int | None, _flag("N", "The model's number of features, for adjusted R².")]
MaxSegments = Annotated[int | None, _flag("N", "Stop past this many segments. Default: 100,000.")]

Labels = Annotated[
    Texts, _flag("SOURCE", "Where the true values come from, if not with the predictions. Repeats.")
]
Id = Annotated[Texts, _flag("F", "The field that a label shares with its prediction. Repeats.")]
LabelId = Annotated[Texts, _flag("F", "The id's field in the labels, if it differs.")]
LabelTime = Annotated[Text, _flag("F", "Each label's time. Default: the Kafka record's; none in a file.")]
LabelWhere = Annotated[Texts, _flag("F=VALUE", "Read only these labels. Repeats.")]
MaxDelay = Annotated[Text, _flag("14d", "How far apart a pair's times may be. A continuous join needs it.")]
MatureAfter = Annotated[Text, _flag("2d", "How long a window stays provisional. Default: learnt.")]

State = Annotated[Path | None, _flag("FILE", "Resume from, and keep everything in, this file.")]
Retain = Annotated[Text, _flag("90d", "Prune older panes. Default: keep all.")]
Out = Annotated[
    Texts, _flag("SINK", "- (the default), FILE.jsonl|csv|parquet, or kafka://HOST:PORT/TOPIC. Repeats.")
]
Rejects = Annotated[
    Path | None, _flag("FILE", "Keep each skipped record, with its place and cause, as JSON Lines.")
]
Drain = Annotated[bool, _flag(None, "Stop at the topics' present ends, or at the end of a pipe.", "--drain")]
Follow = Annotated[bool, _flag(None, "Keep reading files and folders as they grow.", "--follow")]

Start = Annotated[str, _flag("earliest|latest|TIME", "Where a topic is first read from. Default: earliest.")]
Group = Annotated[Text, _flag("NAME", "Also commit offsets to this consumer group, for lag tools.")]
AcceptLoss = Annotated[
    bool, _flag(None, "Go on although records have aged out, or cannot be read.", "--accept-loss")
]
Kafka = Annotated[
    Texts, _flag("NAME=VALUE", "A kafka-python setting. Repeats. Put secrets in the environment.")
]
Registry = Annotated[
    Text, _flag("URL", "A Schema Registry, for Avro and Protobuf.", envvar="R2STREAM_REGISTRY")
]
Schema = Annotated[Text, _flag("FILE", "An .avsc or .proto file, in place of a registry.")]

Serve = Annotated[Text, _flag("[HOST:]PORT", "Serve the dashboard, the JSON API and /metrics.")]
NoToken = Annotated[bool, _flag(None, "Serve beyond this machine without R2STREAM_TOKEN.", "--no-token")]
Alert = Annotated[
    Texts, _flag("RULE", "Alert when a figure crosses a line, as in 'r2<0.8' or 'mae>6'. Repeats.")
]
AlertDrift = Annotated[
    bool, _flag(None, "Alert when R² falls further than it usually varies.", "--alert-drift")
]
AlertNoData = Annotated[
    Text, _flag("10m", "Alert after this long without rows. Default: a window, at least 5m.")
]
AlertTo = Annotated[
    Texts, _flag("URL", "Also send alerts to a webhook or a topic. Repeats.", envvar="R2STREAM_ALERT_TO")
]

Since = Annotated[Text, _flag("T", "From this time or row number.")]
Until = Annotated[Text, _flag("T", "Up to this time or row number.")]
