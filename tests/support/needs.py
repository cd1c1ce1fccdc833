import os

import pytest


def need(found, what):
    """Skip where a program is missing, except in CI, which must install it."""
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"this test needs {what}")
    return found
