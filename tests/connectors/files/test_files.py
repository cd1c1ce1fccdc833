"""`run` and `peek` over files and pipes."""

import bz2
import csv
import gzip
import json
import lzma
import os
import pty
import subprocess
import sys
import time
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.command import COMMAND, Running, r2stream, write_lines
from tests.support.oracle import assert_r2, assert_windows, by_window, shared, stream, windows_of

RECORDS = stream(200, seconds=600)
TABLE = pa.Table.from_pylist(RECORDS)
EXPECTED = windows_of(RECORDS, 300, 60)
HOPPING = ["--time", "ts", "--by", "model", "--window", "5m", "--step", "1m"]


def as_csv(records=RECORDS, sep=",", header="model,ts,y_true,y_pred", number=str, time=str, end="\n"):
    rows = (
        [each["model"], time(each["ts"]), number(each["y_true"]), number(each["y_pred"])] for each in records
    )
    return "".join(line + end for line in [header.replace(",", sep), *map(sep.join, rows)]).encode()


def spelt(pattern):
    return lambda time_s: datetime.fromtimestamp(time_s, UTC).strftime(pattern)


def as_lines(records=RECORDS):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def as_arrow(write):
    buffer = pa.BufferOutputStream()
    with write(buffer, TABLE.schema) as writer:
        for batch in TABLE.to_batches(64):
            writer.write_batch(batch)
    return buffer.getvalue().to_pybytes()


FILES = {
    "csv": as_csv(),
    "tabs and no last newline": as_csv(sep="\t")[:-1],
    "spreadsheet": b"\xef\xbb\xbfSales; y_true report\r\n;;;\r\n"
    + as_csv(
        sep=";",
        header=" Model,TS,Y True,Y-Pred ,,",
        number=lambda v: str(v).replace(".", ","),
        time=spelt("%d.%m.%Y %H:%M:%S"),
        end="\r\n;;;\r\n",
    ),
    "quoted": as_csv(sep=", ", number='"{}"'.format, time=spelt('"%b %d, %Y %I:%M:%S %p"'), end="\r"),
    "json lines": b"\xef\xbb\xbf" + as_lines().replace(b"\n", b"\r\n \n"),
    "json strings": as_lines(
        {name.upper(): str(value) for name, value in record.items()} for record in RECORDS
    ),
    "json array": json.dumps(RECORDS, indent=1).encode(),
    "gzip": gzip.compress(as_csv()),
    "bzip2": bz2.compress(as_lines()),
    "xz": lzma.compress(as_csv()),
    "zstd": pa.compress(as_lines(), "zstd", asbytes=True),
    "parquet": as_arrow(pq.ParquetWriter),
    "packed parquet": gzip.compress(as_arrow(pq.ParquetWriter)),
    "arrow file": as_arrow(pa.ipc.new_file),
    "arrow stream": as_arrow(pa.ipc.new_stream),
}


@pytest.mark.parametrize("name", FILES)
def test_formats_and_spellings_give_the_same_windows(tmp_path, name):
    (tmp_path / "data").write_bytes(FILES[name])
    done = r2stream("run", tmp_path / "data", *HOPPING)
    assert_windows(done.results, EXPECTED)
    assert len(done.results) == len(EXPECTED)
    assert done.stderr == "200 rows read: 200 counted\n"


@pytest.mark.parametrize("name", ["csv", "gzip", "parquet", "arrow stream"])
def test_standard_input(name):
    assert_windows(r2stream("run", "-", *HOPPING, stdin=FILES[name]).results, EXPECTED)


def test_car_prices():
    path = shared("data/car_price.csv")
    assert_r2(r2stream("run", path).results[0]["r2"], 0.907113227824923)
    with path.open() as file:
        rows = list(csv.DictReader(file))[:6000]
    times = [datetime.fromisoformat(row["timestamp"] + "Z").timestamp() for row in rows]
    records = [
        {"model": None, "ts": t, "y_true": float(row["y_true"]), "y_pred": float(row["y_pred"])}
        for t, row in zip(times, rows, strict=True)
    ]
    results = r2stream("run", path, "--time", "timestamp", "--window", "1d", "--step", "6h").results
    assert_windows(results[:8], dict(sorted(windows_of(records, 86_400, 21_600).items())[:8]))


def test_folders_globs_and_partitions(tmp_path):
    pq.write_to_dataset(TABLE[:100], tmp_path / "lake", partition_cols=["model"])
    (tmp_path / "lake/_SUCCESS").touch()
    (tmp_path / "part-1.csv").write_bytes(as_csv(RECORDS[100:150]))
    (tmp_path / "part-2.jsonl").write_bytes(as_lines(RECORDS[150:]))
    done = r2stream("run", tmp_path / "lake", tmp_path / "part-*", tmp_path / "lake/../part-1.csv", *HOPPING)
    assert_windows(done.results, EXPECTED)


def test_bad_csv_rows_cost_only_themselves_across_blocks(tmp_path):
    good = '1700000000,1,2,"two\nlines, ""quoted"""\n1700000001,3,3,\n' * 100_000
    bad = [
        '1700000000,1,2,"stray',
        "1700000000,1",
        "never,1,2,",
        "1700000000,abc,2,",
        "1700000000,,2,",
        "1700000000,1,2,x,y",
    ]
    (tmp_path / "a.csv").write_text("ts,y_true,y_pred,note\n" + good + "\n".join(bad) + "\n" + good)
    done = r2stream("run", tmp_path / "a.csv", "--time", "ts", "--rejects", tmp_path / "bad.jsonl")
    assert (done.results[0]["n"], done.results[0]["skipped"], done.results[0]["r2"]) == (400_000, 2, 0.5)
    causes = ["malformed", "malformed", "bad_time", "nan", "null", "malformed"]
    assert list(map(json.loads, (tmp_path / "bad.jsonl").read_text().splitlines())) == [
        {"place": f"{tmp_path}/a.csv line {300_002 + number}", "cause": cause, "record": line}
        for number, (line, cause) in enumerate(zip(bad, causes, strict=True))
    ]
    assert "400,006 rows read: 400,000 counted, 6 skipped\n  3 malformed" in done.stderr


def test_a_spreadsheets_total_is_not_a_row_but_a_segment_of_that_name_is():
    rows = (
        b'Region,y_true,y_pred\nWest,"$1,000.50","$1,000.50"\nEast\0,$3.00,$3.00\nTotal,"$1,003.50",$7.00\n'
    )
    for content in (rows, rows.strip()):
        done = r2stream("run", "-", stdin=content)
        assert (done.results[0]["n"], done.results[0]["r2"]) == (2, 1.0) and "1 total_row" in done.stderr
    assert r2stream("run", "-", stdin=rows.replace(b"West", b"Total")).results[0]["n"] == 3


def test_bad_json_rows():
    bad = [
        b'{"y_true": 1,',
        b'"y_pred": 2}',
        b'{"y_true":1,"y_pred":NaN}',
        b'{"y_true":1,"y_pred":-Infinity}',
        b'{"a":' + b"[" * 5000,
    ]
    done = r2stream("run", "-", stdin=b"\n".join([*bad, as_lines()]))
    assert [done.results[0][name] for name in ("n", "skipped_nan", "skipped_infinite")] == [200, 1, 1]
    assert "2 malformed" in done.stderr
    assert "1 too_deep" in done.stderr


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (
            b"actual,predicted,ts\n1,2,3\n",
            [],
            'no field "y_true" in data; it has: actual, predicted, ts. Try --y-true actual',
        ),
        (
            b'{"y_true": 1, "out": {"prediction": 2}}\n',
            [],
            "it has: y_true, out.prediction. Try --y-pred out.prediction",
        ),
        (as_lines(), ["--by", "modle"], "Try --by model"),
        (b"y_true,y_pred\nx,1\n", [], "none of the 1 rows of data is usable"),
        (b"y_true,y_pred\n", [], "has no rows"),
        (b"", [], "has no rows"),
        (b"y_true,y_pred,y_true\n1,2,3\n", [], "could be column 1 and 3"),
        (b'y_true,y_pred\n"1,234",5\n', [], "--decimal"),
        (b"y_true,y_pred,ts\n1,2,01/02/2024\n", ["--time", "ts"], "--time-format dmy"),
        ("y_true,y_pred,city\n1,2,Köln\n".encode("cp1252"), ["--by", "city"], "--encoding"),
        (as_csv().decode().encode("utf-16"), [], "--encoding utf-16"),
        (b"// Exported\n" + FILES["json array"], [], "text above its JSON array"),
        (b"PK\x03\x04....", [], "Save it as CSV"),
        (FILES["parquet"][:-20], [], "cannot read data"),
        (FILES["gzip"][:-200], [], "cannot read data"),
        (b"y_true,y_pred\n1,2\n" + b"9" * (17 << 20), [], "line 3 is longer than 16 MiB"),
        (as_csv(), ["--where", "model=z"], "--where matches none"),
        (as_csv(), ["--out", "data"], "both read and written"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_refusals_name_the_cause_and_leave_no_output(tmp_path, content, flags, message):
    (tmp_path / "data").write_bytes(content)
    done = r2stream("run", "data", "--out", "out.csv", *flags, status=2, cwd=tmp_path)
    assert message in done.stderr
    assert os.listdir(tmp_path) == ["data"]


def test_encoding_flag():
    done = r2stream(
        "run",
        "-",
        "--by",
        "city",
        "--encoding",
        "utf-16",
        stdin="y_true\ty_pred\tcity\n1\t2\tKöln\n".encode("utf-16"),
    )
    assert done.results[0]["city"] == "Köln"


def test_sinks_agree_and_text_stays_text(tmp_path):
    names = ["=HYPERLINK(1)", "-5", "@x", 'a "b",\nc']
    source = write_lines(tmp_path / "in.jsonl", stream(100, models=names))
    outs = [
        argument
        for suffix in ("jsonl", "csv", "parquet")
        for argument in ("--out", tmp_path / f"out.{suffix}")
    ]
    printed = r2stream("run", source, *HOPPING, *outs, "--out", "-").results
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())) == printed
    assert pq.read_table(tmp_path / "out.parquet")["ss_res"].to_pylist() == [
        result["ss_res"] for result in printed
    ]
    with (tmp_path / "out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [float(row["r2"]) if row["r2"] else None for row in rows] == [result["r2"] for result in printed]
    assert {row["model"] for row in rows} == {"'=HYPERLINK(1)", "-5", "'@x", 'a "b",\nc'}


def test_a_live_pipe_emits_while_it_is_open():
    with Running("run", "-", *HOPPING) as run:
        for end in (1, 100, 200):
            run.process.stdin.write(as_lines(RECORDS[{1: 0, 100: 1, 200: 100}[end] : end]))
            run.process.stdin.flush()
            expected = {key: value[0] for key, value in windows_of(RECORDS[:end], 300, 60).items()}
            run.until(
                lambda expected=expected: (
                    {key: found["n"] for key, found in by_window(run.results).items()} == expected
                )
            )
        run.process.stdin.close()
        assert run.wait() == 0
        assert_windows(run.results, EXPECTED)


def test_follow_waits_for_whole_lines_new_files_and_rotation(tmp_path):
    log, text = tmp_path / "a.csv", as_csv(RECORDS[:100])

    def counted():
        return sum(found["n"] for found in by_window(run.results).values())

    log.write_bytes(text[:-5])
    os.utime(log, (time.time() + 60,) * 2)  # Still fresh, however long the start takes.
    with Running("run", tmp_path, "--follow", "--time", "ts", "--window", "1d", "--by", "model") as run:
        run.until(lambda: counted() == 99)
        with log.open("ab") as file:
            file.write(text[-5:])
        log.rename(tmp_path / "a.csv.1")
        log.write_bytes(as_csv(RECORDS[100:150]))
        (tmp_path / "b.parquet").write_bytes(b"PAR1 still being written")
        run.until(lambda: counted() == 150)
        pq.write_table(TABLE[150:], tmp_path / "b.parquet")
        run.until(lambda: counted() == 200)
        run.terminate()
        assert_windows(run.results, windows_of(RECORDS, 86_400, 86_400))


def test_a_terminal_gets_a_table_without_users_escapes(tmp_path):
    source = write_lines(tmp_path / "in.jsonl", stream(50, seconds=60, models=["\x1b[2Jevil"]))
    ours, theirs = pty.openpty()
    with subprocess.Popen([COMMAND, "run", source, *HOPPING], stdout=theirs, stderr=theirs):
        shown = ""
        while "rows read" not in shown:
            shown += os.read(ours, 1 << 16).decode(errors="replace")
    assert "window_end" in shown
    assert "\\x1b[2Jevil" in shown
    assert "\x1b[2J" not in shown


def test_peek():
    done = r2stream("peek", "-", "--time", "ts", stdin=b"ts;y_true;y_pred\n15.03.2024;1,5;2\nnever;1;2\n")
    assert done.results[0] == {
        "place": "standard input line 2",
        "time": "2024-03-15T00:00:00Z",
        "y_true": 1.5,
        "y_pred": 2,
    }
    assert done.results[1]["rejected"] == "bad_time"


def test_config_file(tmp_path):
    (tmp_path / "in.csv").write_bytes(as_csv())
    (tmp_path / "r2.toml").write_text(
        'sources = ["in.csv"]\ntime = "ts"\nby = "model"\nwindow = "1h"\nstep = "1m"\nmax-segments = 5'
    )
    assert_windows(r2stream("run", "--config", "r2.toml", "--window", "5m", cwd=tmp_path).results, EXPECTED)
    (tmp_path / "r2.toml").write_text("windwo = 5")
    assert 'unknown setting "windwo"' in r2stream("run", "--config", "r2.toml", cwd=tmp_path, status=2).stderr


def test_importing_and_help_load_nothing_heavy():
    code = "import sys, r2stream, r2stream.cli.commands;"
    code += "print(*{'numba', 'numpy', 'pyarrow', 'river'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout == b"\n"
