"""The `r2stream` command. Commands import their work when they run, so that `--help` is quick."""

import gc
import os
import sys

from r2stream.errors import GateFailed, InputError, R2StreamError, without_secrets


def main() -> None:
    # numpy's BLAS would start a spinning thread for each core, and nothing here uses it.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    gc.set_threshold(50_000)
    from r2stream.cli.commands import app
    from r2stream.cli.console import say, start_logging

    start_logging()
    try:
        app(prog_name="r2stream")
    except SystemExit as done:
        status = done.code if isinstance(done.code, int) else 1
    except GateFailed as failure:
        say(str(failure))
        status = 3
    except R2StreamError as error:
        say(f"error: {error}")
        status = 2 if isinstance(error, InputError) else 1
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        say(f"error: {without_secrets(cause)}")
        status = 1
    try:
        sys.stdout.flush()
    finally:
        # Every file is closed by now. Unloading the compiler takes longer than a small run does.
        os._exit(status)
