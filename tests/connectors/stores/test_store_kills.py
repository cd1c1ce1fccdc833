"""`kill -9` at random moments, while objects land and tables are rewritten."""

import json
import random
import sys
import time

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from tests.support.command import Running, counts, r2stream
from tests.support.oracle import assert_windows, stream, windows_of

pytestmark = pytest.mark.slow

KILLS, SHARE = 6, 600
RECORDS = [each | {"id": number} for number, each in enumerate(stream(KILLS * SHARE))]


# Few objects at a time, so that a share of them takes many commits.
SLOWLY = """
from r2stream import cli
from r2stream_connectors.files import bundles
from r2stream_connectors.stores import volume
bundles.MAX_FILES, volume.CONNECTIONS = 5, 4
cli.main()
"""


def crash_after_each(prefix, write, command, state, is_done, status=0):
    """`write` gets a share of the records. The first is read whole, and some later lives end with work left."""
    rng, interrupted, prefix.link.delay_s = random.Random(0), 0, 0.02
    write(RECORDS[:SHARE], rng)
    r2stream(*command)
    for start in range(SHARE, len(RECORDS), SHARE):
        write(RECORDS[start : start + SHARE], rng)
        before = counts(state)
        with Running(*command, "--follow", program=(sys.executable, "-c", SLOWLY)) as run:
            run.until(lambda before=before: counts(state) != before)
            time.sleep(rng.uniform(0, 0.6))
        interrupted += not is_done(counts(state), start // SHARE + 1)
    assert interrupted
    return r2stream(*command, status=status).results


def test_objects_that_land_in_any_order(prefix, state, s3):
    def write(records, rng):
        parts = (records[start : start + 5] for start in range(0, SHARE, 5))
        texts = ("".join(json.dumps(each) + "\n" for each in part).encode() for part in parts)
        prefix.put_all({f"{rng.randrange(5)}/{rng.random()}.jsonl": text for text in texts})

    command = ["run", prefix.url, "--time", "ts", "--by", "model", "--window", "5m", "--state", state]
    results = crash_after_each(
        prefix, write, command, state, lambda tally, n: tally["rows.read"] == n * SHARE
    )
    assert_windows(results, windows_of(RECORDS, 300, 300))
    assert counts(state) == {"rows.read": len(RECORDS), "rows.counted": len(RECORDS)}
    stored = b"".join(path.read_bytes() for path in state.parent.iterdir())
    assert s3.key.encode() not in stored and s3.secret.encode() not in stored


def test_tables_that_are_merged_compacted_and_corrected(prefix, state):
    urls, options, standing = [f"{prefix.url}/{name}" for name in "pl"], prefix.direct, {}

    def write(records, rng):
        for start in range(0, SHARE, 150):
            rows = pa.Table.from_pylist(records[start : start + 150])
            write_deltalake(
                urls[0], rows.drop("y_true"), mode="append", partition_by="model", storage_options=options
            )
            write_deltalake(urls[1], rows.select(["id", "y_true"]), mode="append", storage_options=options)
        standing.update({each["id"]: each["y_true"] for each in records})
        predictions, labels = (DeltaTable(url, storage_options=options) for url in urls)
        changed, deleted = rng.sample(sorted(standing), 20), rng.sample(sorted(standing), 5)
        labels.update({"y_true": "y_true + 1"}, predicate=f"id IN {tuple(changed)}")
        labels.delete(f"id IN {tuple(deleted)}")
        if records[0]["id"]:
            predictions.update({"y_pred": "0"}, predicate=f"id = {records[7]['id']}")
        rng.choice([predictions, labels]).optimize.compact()
        standing.update({id_: standing[id_] + 1 for id_ in changed})
        for id_ in deleted:
            del standing[id_]

    command = ["run", urls[0], "--labels", urls[1], "--id", "id", "--max-delay", "1d", "--state", state]
    results = crash_after_each(
        prefix,
        write,
        [*command, "--time", "ts", "--by", "model", "--window", "5m"],
        state,
        lambda tally, n: tally.get("labels.withdrawals") == 5 * (n - 1),
        status=2,  # The doubt about the updated predictions outlasts the kills.
    )
    labelled = [each | {"y_true": standing[each["id"]]} for each in RECORDS if each["id"] in standing]
    assert_windows(results, windows_of(labelled, 300, 300))
    tally = counts(state)
    assert (tally["predictions.read"], tally["labels.withdrawals"]) == (len(RECORDS), 5 * (KILLS - 1))
