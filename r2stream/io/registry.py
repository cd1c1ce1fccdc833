"""Finding sources and sinks by URL scheme, and opening them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import fields
from importlib.metadata import entry_points
from typing import Any, cast

from r2stream.errors import InputError
from r2stream.io.connectors import Options, Sink, Source


def scheme_of(url: str) -> str:
    match = re.match(r"([A-Za-z][A-Za-z0-9+]+)://", url)
    return match[1].lower() if match else "file"


def load_connector(kind: str, url: str) -> Any:
    """`kind` is "source" or "sink"."""
    found = entry_points(group=f"r2stream.{kind}s")
    if scheme_of(url) not in found.names:
        raise InputError(
            f"no {kind} reads {scheme_of(url)}:// addresses; there are: {', '.join(sorted(found.names))}"
        )
    return found[scheme_of(url)].load()


def _options(given: Mapping[str, Any]) -> Options:
    known = [each.name for each in fields(Options)]
    for name in given.keys() - known:
        raise InputError(f'no source or sink has an option "{name}"; there are: {", ".join(known)}')
    return Options(**given)


def open_sides(
    urls: Sequence[str], label_urls: Sequence[str], options: Mapping[str, Any], stack: ExitStack
) -> tuple[list[Source], list[Source]]:
    """Each side gets one source for each scheme, with all of its addresses, so that it can spot repeats.

    Beside a source that goes on by itself, the others are followed too. `stack` closes them.
    """
    kinds = {scheme_of(url): load_connector("source", url) for url in (*urls, *label_urls)}
    if not options.get("drain") and any(kind.is_endless for kind in kinds.values()):
        options = {**options, "follow": True}

    def opened(side: Sequence[str]) -> Iterator[Source]:
        for scheme in dict.fromkeys(map(scheme_of, side)):
            own = [url for url in side if scheme_of(url) == scheme]
            yield stack.enter_context(closing(kinds[scheme](own, _options(options))))

    return list(opened(urls)), list(opened(label_urls))


def open_sink(url: str, options: Mapping[str, Any]) -> Sink:
    return cast(Sink, load_connector("sink", url)(url, _options(options)))
