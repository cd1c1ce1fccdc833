"""Finding sources and sinks by URL scheme, with their options, and opening them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cache
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from itertools import accumulate
from typing import Any, cast

from r2stream.errors import InputError
from r2stream.io.connectors import Options, Sink, Source
from r2stream.text.options import Option, check_names, declared, parsed

_entry_points = cache(entry_points)


def scheme_of(url: str) -> str:
    match = re.match(r"([A-Za-z][A-Za-z0-9+]+)://", url)
    return match[1].lower() if match else "file"


@cache
def _installed(kind: str) -> dict[str, EntryPoint]:
    return {each.name: each for each in _entry_points().select(group=f"r2stream.{kind}s")}


def _options_class(entry: EntryPoint) -> type[Options]:
    """The outermost on the way to its module, so that a package's options are known without its heavy imports."""
    for name in accumulate(entry.module.split("."), "{}.{}".format):
        for each in vars(import_module(name)).values():
            if isinstance(each, type) and issubclass(each, Options) and each is not Options:
                return each
    return Options


def connector_options() -> dict[str, Option]:
    found: dict[str, Option] = {}
    for entry in (*_installed("source").values(), *_installed("sink").values()):
        with suppress(Exception):  # A broken connector fails when it is used, and stops no other.
            found |= declared(_options_class(entry))
    return found


def load_connector(kind: str, url: str) -> Any:
    """`kind` is "source" or "sink"."""
    found = _installed(kind)
    if url.startswith("jdbc:"):  # As a file's name, it would be shown with its password.
        raise InputError('leave "jdbc:" out of an address')
    if scheme_of(url) not in found:
        known = ", ".join(sorted(found))
        raise InputError(f"no {kind} reads {scheme_of(url)}:// addresses; there are: {known}")
    return found[scheme_of(url)].load()


def _open(kind: str, url: str, addresses: Any, options: Mapping[str, Any]) -> Any:
    connector = load_connector(kind, url)
    check_names(options.keys() - {"own_files", "rest_s"}, connector_options())
    own = _options_class(_installed(kind)[scheme_of(url)])
    return connector(addresses, own(**parsed(own, options)))


def open_sides(
    urls: Sequence[str], label_urls: Sequence[str], options: Mapping[str, Any], stack: ExitStack
) -> tuple[list[Source], list[Source]]:
    """Each side gets one source for each scheme, with all of its addresses, so that it can spot repeats.

    Beside a source that goes on by itself, the others are followed too. `stack` closes them.
    """
    connectors = (load_connector("source", url) for url in (*urls, *label_urls))
    if not options.get("drain") and any(connector.is_endless for connector in connectors):
        options = {**options, "follow": True}

    def opened(side: Sequence[str]) -> Iterator[Source]:
        for scheme in dict.fromkeys(map(scheme_of, side)):
            own = [url for url in side if scheme_of(url) == scheme]
            yield stack.enter_context(closing(_open("source", own[0], own, options)))

    return list(opened(urls)), list(opened(label_urls))


def open_sink(url: str, options: Mapping[str, Any]) -> Sink:
    return cast(Sink, _open("sink", url, url, options))
