"""Objects on a real S3 server."""

import gzip
import io
import json
import re
import sys
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake

from r2stream import InputError
from r2stream_connectors.files import ledger, rounds, tracking
from r2stream_connectors.stores import store, walk
from tests.support.command import ROOT, Running, counts, r2stream
from tests.support.folders import Follower, csv, jsonl, table
from tests.support.oracle import assert_r2, assert_windows, exact_r2, stream, windows_of

FLAGS = ["--time", "ts", "--by", "model", "--window", "10m"]


def lines(records):
    return "".join(json.dumps(each) + "\n" for each in records).encode()


def parquet(rows):
    pq.write_table(rows, file := io.BytesIO())
    return file.getvalue()


def upto(count):
    return list(range(count))


@pytest.fixture
def at_once(monkeypatch):
    """A trouble is reported, and an object tried again, at the next look."""
    for module, name in ((rounds, "SETTLE_S"), (tracking, "SETTLE_S"), (tracking, "_RETRY_S")):
        monkeypatch.setattr(module, name, -1.0)


@pytest.mark.parametrize("keeps_state", [False, True])
def test_every_format_with_partitions_and_strays(prefix, state, keeps_state):
    records = stream(900)
    a, b, c = ([dict(each) for each in records if each["model"] == model] for model in "abc")
    for each in (*a, *b):
        del each["model"]
    text = "ts;y_true;y_pred\n" + "\n".join(";".join(map(str, each.values())) for each in b[50:])
    prefix.put_all(
        {
            "logs/model=a/1.jsonl.gz": gzip.compress(lines(a[:100])),
            "logs/model=a/odd name+%20é.json": json.dumps(a[100:]).encode(),
            "logs/model=b/part-00000": parquet(pa.Table.from_pylist(b[:50])),
            "logs/model=b/x.csv": text.encode(),
            "logs/c.jsonl": lines(c),
            "logs/empty.csv": b"",
            "logs/_temporary/0.jsonl": lines(c),
            "logs/c.jsonl.tmp": lines(c),
            "logs-old/c.jsonl": lines(c),
        }
    )
    done = r2stream("run", f"{prefix.url}/logs", *FLAGS, *["--state", state] * keeps_state)
    assert_windows(done.results, windows_of(records, 600, 600))


def test_an_object_a_glob_and_a_look(prefix):
    prefix.put_all({"a/1.csv": csv(range(5)), "a/2.txt": csv(range(5, 9)), "b/c/3.csv": csv(range(9, 12))})
    for pattern, wanted in {
        "a/2.txt": range(5, 9),
        "*/*.csv": range(5),
        "**/?.*": range(12),
        "[b]": range(9, 12),
    }.items():
        assert Follower(f"{prefix.url}/{pattern}", follow=False).look() == list(wanted), pattern
    assert r2stream("peek", f"{prefix.url}/b").results[0]["place"] == f"{prefix.url}/b/c/3.csv line 2"
    assert "there are no CSV" in r2stream("run", f"{prefix.url}/c", status=2).stderr


def test_each_counts_once_whenever_and_wherever_it_lands(prefix):
    prefix.put("5/m.jsonl", jsonl(range(10)))
    follower = Follower(prefix.url)
    assert follower.look() == upto(10)
    prefix.put_all({"1/a.csv": csv(range(10, 20)), "5/a.parquet": parquet(table(range(20, 30)))})
    assert follower.look() == upto(30)
    follower.restart()
    assert follower.look() == follower.look() == upto(30)
    assert sorted(prefix.fetched()) == ["1/a.csv", "5/a.parquet", "5/m.jsonl"]
    # Sent again, copied, grown, and at once replaced by as many other bytes.
    prefix.put_all({"1/a.csv": csv(range(10, 20)), "9/m.jsonl.gz": gzip.compress(jsonl(range(10)))})
    prefix.put("5/m.jsonl", jsonl([*range(10), *range(30, 35)]))
    for start in (35, 42, 49):
        prefix.put("latest.jsonl", jsonl(range(start, start + 7)))
        assert follower.look() == upto(start + 7)


def test_a_version_that_lands_during_the_fetch_is_not_cut_short(prefix):
    def replace_it(request):
        if request.startswith("GET") and request.endswith("a.csv"):
            prefix.link.fault = lambda _: None
            prefix.put("a.csv", csv(range(100, 110)))

    prefix.put("a.csv", csv(range(5)))
    prefix.link.fault, follower = replace_it, Follower(prefix.url)
    assert follower.look() == []
    assert follower.look() == list(range(100, 110))


def test_a_large_object_resumes_in_its_middle(prefix, monkeypatch):
    monkeypatch.setattr(store, "CHUNK_BYTES", 100_000)
    monkeypatch.setattr("r2stream_connectors.files.layouts.BLOCK_BYTES", 50_000)
    monkeypatch.setattr("r2stream_connectors.files.detect.BLOCK_BYTES", 50_000)
    prefix.put_all({"a.csv": csv(range(20_000)), "b.parquet": parquet(table(range(20_000, 40_000)))})
    follower = Follower(prefix.url)
    assert 0 < len(follower.look(pieces=2)) < 20_000
    assert follower.look() == upto(40_000)


def test_pages_sweeps_and_old_objects_that_are_packed(prefix, monkeypatch):
    monkeypatch.setattr(ledger, "PACK_OBJECTS", 50)
    count = 1100
    prefix.put_all(
        {f"{n // 100}/{n // 10}/{n}.jsonl": jsonl(range(20 * n, 20 * n + 20)) for n in range(count)}
    )
    follower, rows = Follower(prefix.url), 20 * count
    assert follower.look() == upto(rows)
    assert any("continuation-token" in request for request in prefix.link.requests)
    assert sum(len(name) + len(value) for name, value in follower.positions.items()) < 300 * count
    # As if the tree were much larger.
    monkeypatch.setattr(walk, "PAGE_OBJECTS", 25)
    monkeypatch.setattr(walk, "_BUSY_FOLDERS", 1)
    prefix.link.requests.clear()
    follower.restart()
    follower.look()
    late = {
        "0/0/late.jsonl": jsonl(range(rows, rows + 5)),
        "0/1/copy.jsonl": jsonl(range(20)),
        "0/0/1.jsonl": jsonl([*range(20, 40), *range(rows + 5, rows + 9)]),
        "0/0/2.jsonl": jsonl(range(59, 39, -1)),
    }
    prefix.put_all(late)
    for _ in range(35):
        follower.look()
        assert follower.last.floor_us is not None
    assert follower.look() == upto(rows + 9)
    assert sorted(prefix.fetched()) == sorted(late)
    assert "was rewritten" in follower.troubles[f"{prefix.url}/0/0/2.jsonl"]
    prefix.delete("0/0/2.jsonl")
    follower.look()
    assert not follower.troubles


def test_an_outage_holds_expiry_back_and_loses_nothing(prefix, at_once):
    prefix.link.is_cut, follower = True, Follower(prefix.url)
    prefix.put("1.csv", csv(range(5)))
    assert follower.look() == [] and follower.last.backlog
    assert "cannot read s3://" in follower.troubles["files"]
    prefix.link.is_cut = False
    assert follower.look() == upto(5) and not (follower.troubles or follower.last.backlog)
    prefix.put_all({"2.csv": csv(range(5, 9)), "3.csv": csv(range(9, 12))})
    prefix.link.fault = lambda request: request.endswith("2.csv") and (403, "AccessDenied")
    assert follower.look() == [*range(5), 9, 10, 11] and follower.last.floor_us is not None
    assert list(follower.troubles) == [f"{prefix.url}/2.csv"]
    prefix.link.fault = lambda _: None
    assert follower.look() == upto(12) and follower.last.floor_us is None and not follower.troubles


def test_a_finite_run_waits_out_an_outage(prefix):
    def fail_for_a_while(request):
        if request.endswith("2.csv"):
            until.append(time.monotonic() + 2)
        return until and time.monotonic() < until[0] and (503, "SlowDown")

    prefix.put_all({"1.csv": csv(range(5)), "2.csv": csv(range(5, 9))})
    until, prefix.link.fault = [], fail_for_a_while
    done = r2stream("run", prefix.url)
    assert done.results[0]["n"] == 9 and done.stderr.count("Trying again") == 1


@pytest.mark.parametrize("follow", [[], ["--follow"]])
def test_wrong_credentials_stop_the_run_and_are_not_shown(prefix, s3, follow):
    prefix.put("1.csv", csv(range(5)))
    said = r2stream(
        "run", prefix.url, *follow, env={"AWS_SECRET_ACCESS_KEY": "hunter2hunter2"}, status=1
    ).stderr
    assert "Check the address and the credentials" in said and said.count("\n") == 1
    assert "hunter2" not in said and s3.key not in said


@pytest.mark.parametrize(
    ("log", "kind"),
    [(".hoodie/a", "Hudi"), ("metadata/v1.metadata.json", "Iceberg"), ("_delta_log/0.json", "Delta")],
)
def test_a_tables_files_are_not_read_as_plain_ones(prefix, log, kind):
    prefix.put_all({f"t/{log}": b"{}", "t/day=1/1.parquet": parquet(table(range(5)))})
    for pattern in ("", "t/*/*.parquet", *["t/day=1"] * (kind == "Delta")):
        with pytest.raises(InputError, match=f"/t is an? {kind} table"):
            Follower(f"{prefix.url}/{pattern}").look()


def test_labels_are_corrected_in_place_and_forgotten(prefix, state):
    records = [each | {"id": number} for number, each in enumerate(stream(60))]
    right = [{"id": each["id"], "y_true": each["y_true"]} for each in records]
    prefix.put("predictions/1.jsonl", lines(records))
    prefix.put("labels/1.jsonl", lines([each | {"y_true": 0} for each in right[:5]] + right[5:]))
    command = [
        "run",
        f"{prefix.url}/predictions",
        "--labels",
        f"{prefix.url}/labels",
        "--id",
        "id",
        "--state",
        state,
    ]
    r2stream(*command)
    del records[30], right[30]
    prefix.put("labels/1.jsonl", lines(right))
    expected = exact_r2([(each["y_true"], each["y_pred"]) for each in records])
    assert_r2(r2stream(*command).results[0]["r2"], expected)
    cents = prefix.put("labels/2.jsonl", lines([{"id": 1, "y_true": 1e4}]))
    assert r2stream(*command).results[0]["r2"] < 0
    assert "1 labels taken back" in r2stream("forget", state, cents).stderr
    assert_r2(r2stream(*command).results[0]["r2"], expected)


def test_the_recipe(prefix, state):
    records = [each | {"id": number} for number, each in enumerate(stream(100))]
    prefix.put("predictions/1.jsonl", lines(records))
    write_deltalake(
        f"{prefix.url}/tables/outcomes", pa.Table.from_pylist(records), storage_options=prefix.direct
    )
    recipe = re.search(r"```sh recipe\n([^`]*)", (ROOT / "docs/stores.md").read_text())[1]
    _, *words = recipe.replace("\\\n", "").replace("s3://ml", prefix.url).split()
    r2stream(*words, "--drain", cwd=state.parent)
    (result,) = pq.read_table(io.BytesIO(prefix.get("scores/price.parquet"))).to_pylist()
    assert_r2(result["r2"], exact_r2([(each["y_true"], each["y_pred"]) for each in records]))


def test_a_state_that_read_a_local_copy_goes_on_in_the_store(prefix, state, tmp_path):
    (tmp_path / "1.csv").write_bytes(csv(range(10)))
    r2stream("run", tmp_path / "1.csv", "--state", state)
    prefix.put_all({"1.csv": csv(range(10)), "2.csv": csv(range(10, 15))})
    assert r2stream("run", prefix.url, "--state", state).results[0]["n"] == 15


def test_a_finite_run_writes_the_objects_that_it_would_write_as_files(prefix, tmp_path):
    prefix.put("in.jsonl", lines(stream(300)))
    names = ["out.jsonl", "out.csv", "out.parquet"]
    outs = [
        word for name in names for place in (prefix.url, tmp_path) for word in ("--out", f"{place}/{name}")
    ]
    for _ in range(2):  # The second must not read the first one's results.
        r2stream("run", prefix.url, *FLAGS, *outs)
        assert [prefix.get(name) for name in names] == [(tmp_path / name).read_bytes() for name in names]
    r2stream(
        "run", prefix.url + "/in.jsonl", "--y-true", "typo", "--out", f"{prefix.url}/failed.csv", status=2
    )
    assert not prefix.names("failed")
    prefix.link.fault = lambda request: request.startswith("PUT") and (403, "AccessDenied")
    said = r2stream("run", prefix.url + "/in.jsonl", "--out", f"{prefix.url}/denied.csv", status=1).stderr
    assert f"error: cannot write {prefix.url}/denied.csv" in said


def test_a_run_that_goes_on_writes_parts_through_an_outage(prefix, state):
    def results():
        return [
            row
            for name in prefix.names("out-parts/")
            for row in pq.read_table(io.BytesIO(prefix.get(name))).to_pylist()
        ]

    code = (
        "from r2stream import cli; from r2stream_connectors.stores import sink; sink._PAUSE_S = 1; cli.main()"
    )
    records, command = stream(600), ["run", prefix.url, *FLAGS, "--follow", "--state", state]
    prefix.put("1.jsonl", lines(records[::2]))
    with Running(*command, "--out", f"{prefix.url}/out.parquet", program=(sys.executable, "-c", code)) as run:
        run.until(results)
        prefix.link.fault = lambda request: request.startswith("PUT") and (503, "SlowDown")
        prefix.put("0.jsonl", lines(records[1::2]))
        run.until(lambda: "Results are kept" in run.stderr)
        prefix.link.fault = lambda _: None
        run.until(lambda: "going out again" in run.stderr)
        run.terminate()
    assert_windows(results(), windows_of(records, 600, 600))
    assert counts(state)["rows.read"] == 600 and len(prefix.names("out-parts/")) <= 3
