"""The one way out over HTTP."""

import ssl
from typing import Any

import requests

_TIMEOUT_S = 5.0


def _in_words(error: BaseException) -> str:
    """By its first cause, since the library's own words repeat the address, which may be a secret."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return getattr(error, "strerror", None) or type(error).__name__


def http_request(
    method: str, url: str, login: tuple[str, str] | None = None, **more: Any
) -> requests.Response:
    """Raises OSError if no answer comes. `more` is for `requests.request`."""
    # The system's authorities, where the library would trust only its own list.
    trusted = ssl.get_default_verify_paths()
    verify = trusted.cafile or trusted.capath or True
    # With no `auth` at all, it would send a login from ~/.netrc.
    auth: Any = (login[0].encode(), login[1].encode()) if login else lambda request: request
    try:
        return requests.request(method, url, auth=auth, timeout=_TIMEOUT_S, verify=verify, **more)
    except (OSError, ValueError) as error:
        raise OSError(_in_words(error)) from None
