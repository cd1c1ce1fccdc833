"""A database's URL. It is checked here, because libpq's complaints quote the password."""

import re
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

from r2stream.errors import InputError

APPLICATION = "r2stream"
_HOST = r"(?:\[[\w:.%]+\]|[\w.%-]*)(?::\d{1,5})?"
# Only these settings may hold an @. Any other is the rest of a password that has a / in it.
_LOGIN = "(?:user|password|sslpassword)"
_SETTING = rf"(?:{_LOGIN}=[^&]*|\w+=[^&@]*)"
_URL = re.compile(
    rf"\w+://(?:(?![^@]*[?&]{_LOGIN}=)(?P<user>[^:/?@]*)(?::(?P<password>[^/]*))?@)?"
    rf"(?P<place>{_HOST}(?:,{_HOST})*(?:/[^?@]*)?)(?:\?(?P<settings>{_SETTING}(?:&{_SETTING})*))?"
)
_DEFAULTS = {
    "fallback_application_name": APPLICATION,
    # Without these, a network that drops packets keeps a call waiting for hours.
    "connect_timeout": "10",
    "keepalives_idle": "15",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
}
_FIXED = {"client_encoding": "UTF8"}
# Those that say which database it is, and not how to log in.
_PLACING = ("host", "hostaddr", "port", "dbname", "service")


@dataclass(frozen=True)
class Address:
    # It has no user and no secret, so it may be shown and stored.
    name: str
    uri: str = field(repr=False)


def _escaped(text: str) -> str:
    return quote(unquote(text, errors="surrogateescape"), safe="", errors="surrogateescape")


def parse_address(url: str) -> Address:
    if not (found := _URL.fullmatch(url)):
        raise InputError(
            "a database's address is postgresql://USER@HOST:PORT/DATABASE, and this one is not. "
            "Put the password in PGPASSWORD, or write its / and & as %2F and %26"
        )
    given = dict(pair.split("=", 1) for pair in (found["settings"] or "").split("&") if pair)
    login = {name: found[name] for name in ("user", "password") if found[name]}
    settings = _DEFAULTS | login | given | _FIXED
    place = f"postgresql://{found['place']}"
    placing = "&".join(f"{name}={given[name]}" for name in _PLACING if name in given)
    return Address(
        place + (f"?{placing}" if placing else ""),
        place + "?" + "&".join(f"{name}={_escaped(value)}" for name, value in settings.items()),
    )
