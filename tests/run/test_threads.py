"""Several jobs in one process share only the pool."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from r2stream import InputError, Monitor, windowed_r2
from tests.support.command import write_lines
from tests.support.oracle import assert_windows, stream, windows_of

HOPPING = {"time": "ts", "by": "model", "window": "5m", "step": "1m"}


def updated(records, folder, in_step):
    with Monitor(state=folder / "state.db", **HOPPING) as monitor:
        for start in range(0, len(records), 50):
            in_step()
            monitor.update(records[start : start + 50])
        assert monitor.counts == {"rows.read": len(records), "rows.counted": len(records)}
        return monitor.query("5m")


def consumed(records, folder, in_step):
    with Monitor(**HOPPING) as monitor:
        for start in range(0, len(records), 50):
            write_lines(folder / "rows.jsonl", records[start : start + 50], "a")
            in_step()
            list(monitor.consume(str(folder)))
        assert monitor.counts == {"rows.read": len(records), "rows.counted": len(records)}
        return monitor.query("5m")


def joined(records, _folder, in_step):
    """Every join has the same ids, with other values."""
    records = [each | {"id": number} for number, each in enumerate(records)]
    with Monitor(id="id", **HOPPING) as monitor:
        for start in range(0, len(records), 50):
            in_step()
            monitor.add_labels(records[::-1][start : start + 50])
            monitor.add_predictions(records[start : start + 50])
        assert monitor.counts["predictions.paired"] == monitor.counts["labels.read"] == len(records)
        return monitor.query("5m")


def refused(records, _folder, in_step):
    for _ in range(0, len(records), 50):
        in_step()
        with pytest.raises(InputError, match="more than 1 segments"):
            windowed_r2(records, max_segments=1, **HOPPING)
    return windowed_r2(records, **HOPPING)


def test_jobs_on_threads_do_not_disturb_each_other(tmp_path):
    jobs = [updated, consumed, joined, refused] * 2
    barrier = threading.Barrier(len(jobs), timeout=120)

    def run(number, job):
        # Some names of segments are shared, under other numbers.
        records = stream(300, seed=number, seconds=600, models=(f"own {number}", "a", "b"))
        (folder := tmp_path / str(number)).mkdir()
        try:
            assert_windows(job(records, folder, barrier.wait).to_pylist(), windows_of(records, 300, 60))
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(len(jobs)) as threads:
        list(threads.map(run, range(len(jobs)), jobs))
