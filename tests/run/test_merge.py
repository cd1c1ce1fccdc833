import shutil

import pytest

from r2stream import Monitor, StateError
from r2stream.run.merge import merge_states
from tests.support.command import counts, r2stream
from tests.support.oracle import assert_windows, stream, windows_of
from tests.support.served import served

EAST, WEST = stream(600), stream(600, seed=1, models=("c", "d", "a"))


def region(path, records, step="1m", by="model"):
    with Monitor("ts", "5m", step, by, path) as monitor:
        monitor.update(records)
    return path


def test_merging_again_replaces_that_origin(tmp_path, state):
    east, west = region(tmp_path / "east.db", EAST[:300]), region(tmp_path / "west.db", WEST)
    old_east = shutil.copy(east, tmp_path / "copy.db")
    r2stream("merge", east, west, old_east, "--state", state)
    assert_windows(r2stream("query", state, "--window", "5m").results, windows_of(EAST[:300] + WEST, 300, 60))
    with served(state) as client:
        assert client.get("/api/segments").json()["count"] == 3
        merge_states([region(east, EAST[300:]), east], state)
        assert client.get("/api/health").json()["counts"]["rows.counted"] == 1200
    with pytest.raises(StateError, match="older copy"):
        merge_states([west, old_east], state)
    assert_windows(r2stream("query", state, "--window", "1h").results, windows_of(EAST + WEST, 3600, 60))


def test_what_would_count_wrongly_is_refused(tmp_path, state):
    east, west = region(tmp_path / "east.db", EAST), region(tmp_path / "west.db", WEST)
    merge_states([east], state)
    for inputs, target, message in [
        ([west, region(tmp_path / "step.db", WEST, step="5m")], state, "--step 1m, not --step 5m"),
        ([region(tmp_path / "by.db", WEST, by=None)], state, "--by model, not no --by"),
        ([state, east], tmp_path / "new.db", "itself a merge"),
        ([east], west, "own state"),
    ]:
        with pytest.raises(StateError, match=message):
            merge_states(inputs, target)
    with pytest.raises(StateError, match="takes no rows"):
        region(state, WEST)
    assert counts(state)["rows.counted"] == 600
