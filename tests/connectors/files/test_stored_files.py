"""A folder of 300 rows, and the positions that a format 1 run left after counting them."""

import gzip
import shutil

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from r2stream import InputError
from tests.support.command import ROOT
from tests.support.folders import Follower, csv, jsonl, table


@pytest.fixture
def folder(tmp_path):
    shutil.unpack_archive(ROOT / "tests/stored/1/folder.tar.gz", tmp_path)
    return tmp_path / "in"


def resumed(folder, name=""):
    follower = Follower(folder / name, follow=False)
    for key, value in msgspec.msgpack.decode((folder.parent / "positions.msgpack").read_bytes()).items():
        follower.positions[key.replace("file:", f"file:{folder}/")] = msgspec.msgpack.encode(value)
    return follower


def append(path, data):
    path.write_bytes(path.read_bytes() + data)


@pytest.mark.parametrize("pieces", [0, 1, 3, None])
def test_only_what_is_new_counts(folder, pieces):
    append(folder / "a.csv", b"\n" + csv([300], header=False))
    append(folder / "empty.csv", csv([301], header=False))
    append(folder / "s.arrows", table([302]).to_batches()[0].serialize().to_pybytes())
    (folder / "0-half.jsonl").write_bytes(jsonl(range(50, 91)))
    (folder / "app.jsonl.1").rename(folder / "app.jsonl.2")
    (folder / "app.jsonl.1.gz").write_bytes(gzip.compress(jsonl([*range(50, 100), 303])))
    (folder / "app.jsonl").write_bytes(jsonl([304]))
    (folder / "c.parquet").rename(folder / "moved.parquet")
    pq.write_table(table([305]), folder / "c.parquet")
    (folder / "one.jsonl").rename(folder.parent / "one.jsonl")
    follower = resumed(folder)
    follower.look(pieces)
    assert follower.look() == list(range(300, 306))
    (folder.parent / "one.jsonl").rename(folder / "back.jsonl")
    for name in ("s.arrows", "b.csv.gz", "moved.parquet"):
        shutil.copy(folder / name, folder / f"copy-{name}")
    assert follower.look() == list(range(300, 306))


def test_a_named_log_that_was_rotated_meanwhile(folder):
    append(folder / "app.jsonl", jsonl([300]))
    (folder / "app.jsonl").replace(folder / "app.jsonl.1")
    (folder / "app.jsonl").write_bytes(jsonl([301]))
    assert resumed(folder, "app.jsonl").look() == [300, 301]


@pytest.mark.parametrize("name", ["app.jsonl", "c.parquet"])
def test_a_file_that_was_rewritten_meanwhile(folder, name):
    if name == "c.parquet":
        pq.write_table(pa.concat_tables([table(range(200, 250)), table([300])]), folder / name)
    else:
        (folder / name).write_bytes(jsonl([300, *range(51, 100)]))
    with pytest.raises(InputError, match="was rewritten"):
        resumed(folder).look()
