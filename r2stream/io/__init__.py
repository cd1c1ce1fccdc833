"""Batches, sources and sinks. With `r2stream.text` and `r2stream.errors`, all that a connector builds on."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Each name is loaded on first use, the light ones first: `--help` needs connectors' options, but not numba or pyarrow.
_LIGHT_HOMES = ("text.options", "io.connectors", "io.registry")
_HOMES = (*_LIGHT_HOMES, "jit", "jit.threads", "io.batch", "io.reader", "io.results", "io.http")

if TYPE_CHECKING:
    from r2stream.io.batch import *
    from r2stream.io.connectors import *
    from r2stream.io.http import http_request
    from r2stream.io.reader import *
    from r2stream.io.registry import *
    from r2stream.io.results import *
    from r2stream.jit import Bytes, BytesOut, IntGrid, Ints, IntsOut, array_type, at, helper, inline, kernel
    from r2stream.jit.threads import map_in_order
    from r2stream.text.options import Is, option
else:

    def __getattr__(name: str) -> Any:
        for home in () if name.startswith("_") else _HOMES:
            if name in (found := vars(import_module(f"r2stream.{home}"))):
                return globals().setdefault(name, found[name])
        raise AttributeError(f"module 'r2stream.io' has no attribute {name!r}")
