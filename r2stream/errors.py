"""Errors whose message is meant for the user: each names the cause and the way out."""


class R2StreamError(Exception):
    """The base of every error that r2stream raises on purpose."""


class InputError(R2StreamError, ValueError):
    """The data or the settings cannot be used as they are."""


class StateError(R2StreamError):
    """The state file cannot be opened, resumed or written."""


class ConnectorError(R2StreamError):
    """A source or sink cannot be reached, or has lost data."""
