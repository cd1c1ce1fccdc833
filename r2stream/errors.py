"""Errors whose message is meant for the user: each names the cause and the way out."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

# For what the user should know and need not stop for.
log = logging.getLogger("r2stream")

# Each with what takes its place. An address has one slash once it has been taken for a path.
_SECRETS = (
    # A password in an address may hold anything, so as a setting it reaches to the end.
    (r"(?s)(\w:/.*?)[?&]\w*password=.*", r"\1"),
    # libpq's keyword.
    (r"(password(?:=|\s+=\s*))(?:'(?:\\.|[^'\\])*'|(?:\\.|\S)+)", r"\1***"),
    # A login reaches to the last @, unless that is in a setting. Among other words, a port is no password.
    (r"\A(\w+://)(?![^@]*[?&]user=)[^/]*:[^/]*@(?=\S*\Z)", r"\1"),
    (r"(?<=\w:/)(/?)(?![^@\s]*[?&]user=)[^\s:/\[]*:(?!\s|\d+(?:[/,?][^\s@]*)?:?\s).*@", r"\1"),
    # Any other setting may be a token, but for those that say which database it is.
    (r"(://\S*?)\?(?!(?:(?:host|hostaddr|port|dbname|service)=[^&\s]*&?)+(?!\S))\w+=\S*", r"\1"),
)


def without_secrets(text: str) -> str:
    """For showing an address, or a message that may quote one.

    >>> without_secrets("no file postgresql:/ann:s3cret@db:5432/shop, or host=db password='a b'")
    'no file postgresql:/db:5432/shop, or host=db password=***'
    """
    for pattern, replacement in _SECRETS:
        text = re.sub(pattern, replacement, text)
    return text


class R2StreamError(Exception):
    """The base of every error that r2stream raises on purpose."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(without_secrets(each) if isinstance(each, str) else each for each in args))


class InputError(R2StreamError, ValueError):
    """The data or the settings cannot be used as they are."""


class StateError(R2StreamError):
    """The state file cannot be opened, resumed or written."""


class ConnectorError(R2StreamError):
    """A source or sink cannot be reached, or has lost data."""


class GateFailed(R2StreamError):
    """A result meets a rule of --fail-if."""


class TooManySegments(InputError):
    """The limit on segments is reached, which is no one record's fault."""


# Quoted text is the user's, and stays as it is. So does a whole command.
_FLAG = re.compile(
    r'"[^"\n]*"|`r2stream [^`\n]*`|(?<![\w-])--([a-z]+(?:-[a-z]+)*)(?: ("[^"\n]*"|[.,](?= |$)|[^\s"]*[^\s".,;:)]))?'
)
_PROSE = re.compile(
    r"--.*|an?|and|are|as|at|by|can|cannot|does|for|from|go|has|if|in|is|it|keeps|matches|may|must|names|needs?"
    r"|of|on|only|or|says|still|takes|that|the|to|unset|value|was|when|where|which|will|with|would"
)


def _as_argument(found: re.Match[str]) -> str:
    flag, word = found.groups()
    if flag is None:
        return found[0]
    name = flag.replace("-", "_")
    if word is None or _PROSE.fullmatch(word):
        return f"{name}=" + (f" {in_python_terms(word)}" if word else "")
    return f"{name}={word}" if word.isdecimal() or word[0] in "\"'" else f'{name}="{word}"'


def in_python_terms(message: str) -> str:
    """Messages are written once, with flags. Each flag is an argument in Python.

    >>> print(in_python_terms("--window 1h needs --time to name a field. Try --time-format dmy"))
    window="1h" needs time= to name a field. Try time_format="dmy"
    """
    return _FLAG.sub(_as_argument, message)


@contextmanager
def python_errors() -> Iterator[None]:
    """For every way in from Python: errors that pass through name arguments, not flags."""
    try:
        yield
    except R2StreamError as error:
        error.args = (in_python_terms(str(error)),)
        raise
