"""Each row of a file counts once, whatever is done to the file."""

import gzip
import io
import os
import random
import shutil
from contextlib import nullcontext

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from r2stream import InputError
from r2stream_connectors.files import matching
from r2stream_connectors.files.volumes import Signature
from tests.support.folders import Follower, csv, jsonl, table


@pytest.fixture(autouse=True)
def age(monkeypatch):
    """Every file is as many seconds old as `age.seconds` says."""

    def age_s(_signature):
        return age_s.seconds

    age_s.seconds = 1.0
    monkeypatch.setattr(Signature, "age_s", property(age_s))
    return age_s


def append(path, data):
    with open(path, "ab") as file:
        file.write(data)


def upto(count):
    return list(range(count))


class Log:
    """All that its writer means to write, and where each row ends."""

    def __init__(self, kind):
        self.kind, self.ends, self._buffer = kind, [], io.BytesIO(csv([]) if kind == "csv" else b"")
        self._buffer.seek(0, 2)
        self._arrow = kind == "arrows" and pa.ipc.new_stream(self._buffer, table([0]).schema)

    def add(self, numbers):
        for part in [numbers] if self._arrow else [[number] for number in numbers]:
            if self._arrow:
                self._arrow.write_table(table(part))
            else:
                self._buffer.write(csv(part, header=False) if self.kind == "csv" else jsonl(part))
            # A JSON object is whole before its line break.
            self.ends += [(self._buffer.tell() - (self.kind == "jsonl"), number) for number in part]

    @property
    def data(self):
        return self._buffer.getvalue()


class Folder:
    """Does to files what people and log rotation do, and knows which rows each one shows."""

    def __init__(self, path, rng, follower):
        self.path, self.rng, self.follower = path, rng, follower
        # By name: the log that the file is a start of, its length, and whether it is packed.
        self.files, self.live, self.copying, self.rows, self.seen = {}, set(), {}, 0, set()

    def write(self, name, log, length, packed=False, mode="wb"):
        start = self.files[name][1] if mode == "ab" else 0
        with open(self.path / name, mode) as file:
            file.write(gzip.compress(log.data[:length]) if packed else log.data[start:length])
        self.files[name] = (log, length, packed)

    def forget(self, name):
        self.live.discard(name)
        self.copying.pop(name, None)
        return self.files.pop(name, None)

    def pick(self, names):
        return self.rng.choice(sorted(names)) if names else None

    def name_besides(self, other=None):
        names = [f"{stem}.log{suffix}" for stem in "ab" for suffix in ("", ".1", ".2", ".3.gz")]
        name = self.rng.choice([name for name in names if name != other])
        self.forget(name)
        return name

    def create(self):
        name = self.name_besides()
        if self.rng.random() < 0.5:
            (self.path / name).unlink(missing_ok=True)
        self.write(name, Log(self.rng.choice(["csv", "jsonl", "arrows"])), 0)
        self.live.add(name)
        self.append(name)

    def append(self, name=None, half=False):
        if name := name or self.pick(self.live):
            log, length, _ = self.files[name]
            count = self.rng.choice([1, 1, 2, 5, 40])
            log.add(list(range(self.rows, self.rows + count)))
            self.rows += count
            stop = self.rng.randint(max(length, len(log.data) - 40), len(log.data)) if half else len(log.data)
            self.write(name, log, stop, mode="ab")

    def half_a_line(self):
        self.append(half=True)

    def copy(self, half=False):
        if source := self.pick(self.files):
            log, length, packed = self.files[source]
            name = self.name_besides(source)
            self.write(name, log, self.rng.randint(0, length) if half else length, packed and not half)
            self.copying |= {name: length} if half else {}

    def half_a_copy(self):
        self.copy(half=True)

    def finish_a_copy(self):
        if name := self.pick(self.copying):
            self.write(name, self.files[name][0], self.copying.pop(name), mode="ab")

    def rename(self):
        if source := self.pick(self.files):
            name, is_live = self.name_besides(source), source in self.live
            self.files[name] = self.forget(source)
            (self.path / source).replace(self.path / name)
            self.live |= {name} if is_live else set()

    def compress(self):
        if source := self.pick(self.files):
            self.write(self.name_besides(source), *self.files[source][:2], packed=True)
            self.maybe_look()
            self.delete(source)

    def copytruncate(self):
        if name := self.pick(self.live):
            log, length, _ = self.files[name]
            self.write(self.name_besides(name), log, length)
            self.append(name)
            self.maybe_look()
            self.write(name, Log(log.kind), 0)
            self.maybe_look()
            self.append(name)

    def delete(self, name=None):
        if name := name or self.pick(self.files):
            self.forget(name)
            (self.path / name).unlink()

    def restart(self):
        self.follower.look(pieces=self.rng.randrange(3))
        self.follower.restart()
        self.look()

    def maybe_look(self):
        if self.rng.random() < 0.5:
            self.look()

    def look(self):
        self.seen |= {row for log, length, _ in self.files.values() for end, row in log.ends if end <= length}
        assert self.follower.look() == sorted(self.seen)
        assert self.follower.predicted == [number % 7 + 100.5 for number in self.follower.counted]


STEPS = ["append"] * 3 + [
    "half_a_line",
    "copy",
    "half_a_copy",
    "finish_a_copy",
    "rename",
    "compress",
    "copytruncate",
]
STEPS += ["delete", "create", "restart"]


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 600), marks=pytest.mark.slow)])
def test_any_history_of_a_folder_counts_each_row_once(tmp_path, seeds):
    for seed in seeds:
        (path := tmp_path / str(seed)).mkdir()
        rng, done = random.Random(seed), []
        folder = Folder(path, rng, Follower(path))
        try:
            for step in ["create", *rng.choices(STEPS, k=40), "look"]:
                done.append(step)
                getattr(folder, step)()
                folder.maybe_look()
        except Exception as error:
            error.add_note(f"seed {seed}: {done}")
            raise


@pytest.mark.parametrize("follow", [True, False])
def test_a_named_log_is_followed_through_its_rotations(tmp_path, follow):
    log, follower = tmp_path / "app.jsonl", Follower(tmp_path / "app.jsonl", follow=follow)
    (tmp_path / "app.jsonl.9").write_bytes(jsonl([900]))
    os.utime(tmp_path / "app.jsonl.9", (0, 0))
    log.write_bytes(jsonl(range(10)))
    assert follower.look() == upto(10)
    append(log, jsonl([10]))
    log.rename(tmp_path / "app-monday.jsonl")
    (tmp_path / "app-other.jsonl").write_bytes(jsonl([901]))
    (tmp_path / "app.py").write_text("print(1)\nprint(2)\n")
    (tmp_path / "app.jsonl.1.gz").write_bytes(gzip.compress(jsonl([11, 12])))
    log.write_bytes(jsonl([13]))
    assert follower.look() == upto(14)
    follower.restart()
    append(tmp_path / "app-monday.jsonl", jsonl([14]))
    assert follower.look() == upto(15)
    assert not follower.troubles


def test_copytruncate_under_a_writer_that_neither_appends_nor_repeats_its_header(tmp_path):
    log, follower = tmp_path / "app.csv", Follower(tmp_path)
    with log.open("wb", 0) as writer:
        for day in range(3):
            writer.write(csv(range(100 * day, 100 * day + 95), header=not day))
            shutil.copy(log, tmp_path / f"app.csv-2026030{day}")
            writer.write(csv(range(100 * day + 95, 100 * day + 100), header=False))
            assert follower.look() == upto(100 * day + 100)
            os.truncate(log, 0)
            follower.restart()
            assert follower.look() == upto(100 * day + 100)


def test_tables_that_differ_only_in_the_middle_or_in_their_partition_all_count(tmp_path):
    rows = table(range(20_000))
    middle = rows.set_column(1, "y_true", pa.array(np.arange(20_000) * (np.arange(20_000) != 9)))
    for name, each in {"a": rows, "b": middle, "copy": rows}.items():
        pyarrow.feather.write_feather(each, tmp_path / f"{name}.arrow", compression="uncompressed")
    for model in "xy":
        (tmp_path / f"model={model}").mkdir()
        (tmp_path / f"model={model}/part.csv").write_bytes(csv(range(5)))
        pq.write_table(rows[:5], tmp_path / f"model={model}/part.parquet")
    assert len(Follower(tmp_path, follow=False).look()) == 40_020


@pytest.mark.parametrize("is_gone", [False, True])
def test_a_file_that_only_starts_like_another_counts_whole(tmp_path, is_gone):
    (tmp_path / "a.jsonl").write_bytes(jsonl(range(100, 200)))
    follower = Follower(tmp_path)
    follower.look()
    if is_gone:
        (tmp_path / "a.jsonl").unlink()
    (tmp_path / "b.jsonl").write_bytes(jsonl([*range(100, 198), 1, 199]))
    (tmp_path / "c.jsonl").write_bytes(jsonl([*range(100, 105), 2]))
    assert len(follower.look()) == 206


def test_two_files_may_go_their_own_ways_from_one_start(tmp_path):
    (tmp_path / "a.csv").write_bytes(csv(range(50)))
    follower = Follower(tmp_path)
    follower.look()
    (tmp_path / "b.csv").write_bytes(csv(range(60)))
    follower.look()
    append(tmp_path / "a.csv", csv(range(60, 70), header=False))
    assert follower.look() == upto(70)


def save(path, numbers):
    if path.suffix == ".parquet":
        pq.write_table(table(numbers), path)
    else:
        path.write_bytes(csv(numbers))


@pytest.mark.parametrize("name", ["drop.csv", "drop.parquet"])
@pytest.mark.parametrize(
    "again", [range(499, 900), range(499, -1, -1), [*range(250), 1000, *range(251, 500)], range(470)], ids=str
)
def test_a_new_file_under_an_old_name_is_a_rewrite_if_it_shares_rows(tmp_path, age, name, again):
    age.seconds, follower = 10, Follower(tmp_path)
    save(tmp_path / name, range(500))
    follower.look()
    save(tmp_path / name, again)
    assert follower.look() == upto(500)
    assert "was rewritten" in follower.troubles[str(tmp_path / name)]
    follower.restart()
    (tmp_path / name).rename(tmp_path / f"{name}.1")
    save(tmp_path / name, range(500, 600))
    assert follower.look() == upto(600)


@pytest.mark.parametrize("column", ["y_true", "y_pred"])
@pytest.mark.parametrize("by", [None, "model"])
def test_a_file_whose_every_prediction_or_true_value_is_new_is_a_rewrite(tmp_path, caplog, column, by):
    rows = pl.DataFrame(
        {
            "ts": 1_700_000_000 + np.arange(50),
            "model": "a",
            "y_true": np.arange(50.0),
            "y_pred": np.arange(50) + 0.5,
        }
    )
    follower = Follower(tmp_path, follow=False, by=by)
    rows.write_csv(tmp_path / "a.csv")
    follower.look()
    rows.with_columns(pl.col(column) + 0.25, model=pl.lit("b")).write_csv(tmp_path / "a.csv")
    with nullcontext() if by else pytest.raises(InputError, match="was rewritten"):
        follower.look()
    assert ("both count" in caplog.text) == bool(by)


def test_a_spreadsheets_new_spelling_of_the_same_rows_is_a_rewrite(tmp_path):
    (tmp_path / "a.csv").write_text("ts,y_true,y_pred\n2026-03-20 08:00,1.0,2.5\n2026-03-21 08:00,3.0,4.5\n")
    follower = Follower(tmp_path, follow=False)
    follower.look()
    (tmp_path / "a.csv").write_text(
        "ts;y_true;y_pred;note\r\n20.03.2026 08:00;1;2,5;\r\n21.03.2026 08:00;9;4,5;x\r\n"
    )
    with pytest.raises(InputError, match="was rewritten"):
        follower.look()


@pytest.mark.parametrize("values", [2, 5, 40, 300])
def test_ratings_that_recur_by_chance_are_no_rewrite(tmp_path, values):
    rng, follower, total = np.random.default_rng(0), Follower(tmp_path, follow=False, time=None), 0
    for size in (2000, 30, 500, 5000, 100):
        rows = rng.integers(values, size=(size, 2)).tolist()
        (tmp_path / "a.csv").write_text("y_true,y_pred\n" + "".join(f"{y},{p}\n" for y, p in rows))
        total += size
        assert len(follower.look()) == total


def test_a_growing_arrow_stream_keeps_its_dictionaries(tmp_path):
    follower = Follower(tmp_path, by="city")
    parts = [
        table([n]).append_column("city", pa.array([city]).dictionary_encode())
        for n, city in enumerate("aabbc")
    ]
    with (tmp_path / "s.arrows").open("wb", 0) as file, pa.ipc.new_stream(file, parts[0].schema) as writer:
        for count, part in enumerate(parts, 1):
            writer.write_table(part)
            assert follower.look() == upto(count)
            if count % 3 == 0:
                follower.restart()
    assert follower.look() == upto(5)


@pytest.mark.parametrize("follow", [True, False])
def test_a_last_line_with_no_line_break(tmp_path, age, caplog, follow):
    log, follower = tmp_path / "a.csv", Follower(tmp_path, follow=follow)

    def after(data, seconds):
        append(log, data)
        age.seconds = seconds
        follower.look()
        follower.look()
        return len(follower.counted)

    assert after(csv([0, 1]) + b"1772438402,2", 10**6) == 2
    assert after(b",1", 60) == 2  # Too short, beside 100.5 and 101.5
    assert after(b"02.5", 1) == 2
    assert after(b"\n1772438403,3,103.5", 6) == 4
    assert after(b"5\n" + csv([4], header=False), 1) == 5
    assert "line 5 grew" in caplog.text
    assert after(b"1772438405,5,7", 4000) == 6
    assert follower.predicted == [100.5, 101.5, 102.5, 103.5, 104.5, 7]


def test_a_row_named_like_a_total_counts_once_another_follows(tmp_path, age):
    age.seconds, follower = 10**6, Follower(tmp_path, time=None)
    (tmp_path / "a.csv").write_text("kind,y_true,y_pred\nMin,0,1\nSum,1,1\n")
    assert follower.look() == [0]
    append(tmp_path / "a.csv", b"Max,2,1\n")
    assert follower.look() == [0, 1, 2]


BAD_FILES = {
    "b.json": (b'[{"ts":1772438400,"city":"Oslo","y_true":1,"y_pred":2},{"ts":17724', "not well formed"),
    "b.csv": (b"ts,city,y_true,y_pred\n1772438400,M\xfcnchen,1,2\n", "--encoding"),
    "b.tsv": (b"ts\tcity\ty_pred\n1772438400\tOslo\t1\n", 'no field "y_true"'),
    "b.log": (b"export started\nexport finished, 100 rows\nexport started\n", "no field"),
    "b.jsonl": (b'{"level": "info"}\n' * 1000, "no field"),
    "b.parquet": (b"PAR1 and nothing more", "cannot read"),
    "b.csv.gz": (gzip.compress(csv(range(50, 90)))[:-30], "cannot read"),
    "b.arrows": (b"\xff\xff\xff\xff\x08\0\0\0" + b"nonsense" * 9, "cannot read"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_set_aside_until_it_changes(tmp_path, age, name):
    def rows(number):
        return f"ts,city,y_true,y_pred\n1772438400,Oslo,{number},1\n"

    (tmp_path / name).write_bytes(BAD_FILES[name][0])
    (tmp_path / "c.csv").write_text(rows(0))
    follower = Follower(tmp_path, by="city")
    assert follower.look() == [0]
    assert not follower.troubles  # It may still be being written.
    age.seconds = 10
    follower.restart()
    (tmp_path / "d.csv").write_text(rows(1))
    assert follower.look() == [0, 1]
    assert BAD_FILES[name][1] in follower.troubles[str(tmp_path / name)]
    (tmp_path / name).write_text(rows(2))
    assert follower.look() == [0, 1, 2]
    assert not follower.troubles


def test_a_fault_deep_in_a_file_keeps_what_came_before_it(tmp_path, age):
    age.seconds, follower = 10, Follower(tmp_path, time=None, by="city")
    rows = [f"Oslo,{number},1,{'x' * 1000}\n".encode() for number in range(20_000)]

    def write(city):
        (tmp_path / "a.csv").write_bytes(
            b"".join([b"city,y_true,y_pred,note\n", *rows[:9000], city + rows[9000], *rows[9001:]])
        )

    write(b"\xfc")
    assert follower.look() == upto(len(follower.counted))
    assert 4000 < len(follower.counted) <= 9000 and follower.troubles
    write(b"")
    assert follower.look() == upto(20_000)


def test_wrong_flags_stop_a_run_that_has_read_nothing(tmp_path, age):
    age.seconds = 10
    (tmp_path / "a.csv").write_bytes(csv(range(3)))
    with pytest.raises(InputError, match='no field "actual"'):
        Follower(tmp_path, y_true="actual").look()


def test_a_resumed_file_keeps_its_spelling(tmp_path):
    (tmp_path / "a.csv").write_text("ts;y_true;y_pred\n20/03/2026 08:00;0,5;1\n")
    follower = Follower(tmp_path, follow=False)
    follower.look()
    append(tmp_path / "a.csv", b"01/04/2026 08:00;1,234;1\n")
    assert follower.look() == [0.5, 1.234]


@pytest.mark.parametrize("start", [b"", b"Title\n" + b"x" * 2000 + b"\n"])
def test_a_new_file_is_compared_with_few_others(tmp_path, monkeypatch, start):
    compared, checks = [], matching._checks
    monkeypatch.setattr(matching, "_checks", lambda content: compared.append(1) or checks(content))
    for number in range(1, 200):
        (tmp_path / f"{number}.csv").write_bytes(start + csv([0, 0, number]))
    assert len(Follower(tmp_path, follow=False).look()) == 3 * 199
    assert len(compared) < 100


@pytest.mark.parametrize("time", ["ts", None])
def test_a_rewrite_is_caught_when_its_old_rows_come_late(tmp_path, age, time):
    age.seconds, follower = 10, Follower(tmp_path, time=time)
    (tmp_path / "a.csv").write_bytes(csv(range(999, -1, -1)))
    follower.look()
    (tmp_path / "a.csv").write_bytes(csv(range(1999, 1499, -1)))
    for newest in (1499, 999, 499):
        follower.look()
        follower.restart()
        append(tmp_path / "a.csv", csv(range(newest, newest - 500, -1), header=False))
    assert follower.look() == upto(2000)
    assert "was rewritten" in follower.troubles[str(tmp_path / "a.csv")]


@pytest.mark.parametrize("is_link", [False, True])
def test_the_last_rows_of_a_named_log_behind_a_link_or_in_a_folder_below(tmp_path, is_link):
    log, first = tmp_path / "current.jsonl", tmp_path / ("monday.jsonl" if is_link else "current.jsonl")
    first.write_bytes(jsonl(range(5)))
    if is_link:
        log.symlink_to(first)
    follower = Follower(log, follow=False)
    follower.look()
    append(first, jsonl([5]))
    (tmp_path / "old").mkdir()
    log.rename(tmp_path / ("unused" if is_link else "old/current.jsonl.1"))
    if is_link:
        log.symlink_to(tmp_path / "tuesday.jsonl")
    log.write_bytes(jsonl([6]))
    assert follower.look() == upto(7)


@pytest.mark.parametrize("into_row", [3, 12, 17])
def test_copytruncate_in_the_middle_of_a_row_costs_only_that_row(tmp_path, age, into_row):
    first = csv(range(100, 200), header=False) + csv([200], header=False)[:into_row]
    header = b"ts,y_true,y_pred".ljust(4095 - len(first)) + b"\n"
    log, follower = tmp_path / "app.csv", Follower(tmp_path, time=None)
    log.write_bytes(header + first)
    follower.look()
    shutil.copy(log, tmp_path / "app.csv.1")
    log.write_bytes(csv(range(200, 300), header=False)[into_row:])
    age.seconds = 10**6
    follower.look()
    assert follower.look() == [*range(100, 200), *range(201, 300)]
