import time

import pytest

from r2stream.jit import threads


def test_no_share_is_still_running_when_an_error_reaches_the_caller(monkeypatch):
    monkeypatch.setattr(threads, "WORKERS", 2)
    finished = []

    def work(start, _stop):
        if not start:
            raise ValueError("the first share")
        time.sleep(0.1)
        finished.append(start)

    with pytest.raises(ValueError, match="first share"):
        threads.map_ranges(work, 2, rows_each=10**6)
    assert finished == [1]
