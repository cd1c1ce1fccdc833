"""Delta tables, on disk or in an object store. The sources of files and objects hand them over."""

from importlib.util import find_spec

from r2stream.errors import InputError


def need_library(table: str) -> None:
    if find_spec("deltalake") is None:
        raise InputError(
            f"{table} is a Delta table, which needs deltalake. Install the extra: r2stream[delta]"
        )
