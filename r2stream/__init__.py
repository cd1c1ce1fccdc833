"""Live, exact R² for deployed regression models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from r2stream.api.logger import Logger as Logger
    from r2stream.api.monitor import Monitor as Monitor
    from r2stream.api.state import open as open
    from r2stream.api.windowed import windowed_r2 as windowed_r2
    from r2stream.errors import InputError as InputError
    from r2stream.errors import R2StreamError as R2StreamError
    from r2stream.errors import StateError as StateError
    from r2stream.online.cumulative import OnlineR2 as OnlineR2
    from r2stream.online.decayed import DecayedR2 as DecayedR2
    from r2stream.online.rolling import RollingR2 as RollingR2
    from r2stream.online.rolling_array import rolling_r2 as rolling_r2
    from r2stream.online.score import r2_score as r2_score
    from r2stream.stats.figures import Report as Report

# Loaded on first use: numba and pyarrow take most of a second to import.
_HOMES = {
    "DecayedR2": "online.decayed",
    "InputError": "errors",
    "Logger": "api.logger",
    "Monitor": "api.monitor",
    "OnlineR2": "online.cumulative",
    "R2StreamError": "errors",
    "Report": "stats.figures",
    "RollingR2": "online.rolling",
    "StateError": "errors",
    "open": "api.state",
    "r2_score": "online.score",
    "rolling_r2": "online.rolling_array",
    "windowed_r2": "api.windowed",
}
# A star import must not hide the built-in open.
__all__ = [name for name in _HOMES if name != "open"]
__version__: str


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module 'r2stream' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"r2stream.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*_HOMES, "__version__"]
