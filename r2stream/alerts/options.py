"""What a run is told about alerts. `--help` reads this file."""

from dataclasses import dataclass
from typing import Any

from r2stream.text.options import option


def _several(given: Any, _flag: str) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


@dataclass(frozen=True, repr=False)
class AlertOptions:
    alert: tuple[str, ...] = option(
        (), "Alert when a figure crosses a line: 'r2<0.8', or 'mae>6 for city=Oslo'.", "RULE", parse=_several
    )
    alert_drift: bool = option(False, "Alert when R² falls further than it usually varies.")
    alert_no_data: str | None = option(
        None, "Alert after this long without rows. Default: a window, at least 5m.", "10m"
    )
    alert_to: tuple[str, ...] = option(
        (),
        "Also send alerts to a webhook, a topic, chat or email.",
        "URL",
        parse=_several,
        envvar="R2STREAM_ALERT_TO",
    )
    public_url: str | None = option(None, "The dashboard's address, for the link in each alert.", "URL")

    @property
    def are_on(self) -> bool:
        return bool(self.alert or self.alert_drift or self.alert_no_data or self.alert_to)
