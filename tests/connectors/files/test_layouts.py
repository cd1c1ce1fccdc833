"""Files as programs export them: the shape of headers, rows and folders."""

import json
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from r2stream import InputError, Monitor
from r2stream_connectors.files import layouts
from tests.support.command import r2stream
from tests.support.oracle import assert_r2, exact_r2

PAIRS = [(10.0, 12.0), (20, 18), (30, 33), (40, 37), (50, 52), (60, 55)]
OBJECTS = [{"y_true": y, "y_pred": p, "more": [{"text": '}{"a"\n'}]} for y, p in PAIRS]


def lines(header, row):
    return header + "\n" + "".join(row.format(n=n + 1, y=y, p=p) + "\n" for n, (y, p) in enumerate(PAIRS))


def read(path, **settings):
    with Monitor(**settings) as monitor:
        list(monitor.consume(str(path)))
        return monitor.query(by=[]).to_pylist()[0], monitor.counts


@pytest.mark.parametrize("block_bytes", [1 << 22, 37])
@pytest.mark.parametrize(
    ("text", "settings"),
    [
        (lines('"y_true","y_pred"', '"{n}",{y},{p}'), {}),
        (lines('"y_true","y_pred","note"', '"{n}",{y},{p},'), {}),
        (lines('"y_true"\t"y_pred"', '"car {n}"\t{y}\t{p}'), {}),
        (lines('"","y_true","y_pred"', '"{n}",{y},{p}'), {}),
        (lines("y_true,y_pred", "{y},{p},"), {}),
        (lines("id,y_true,y_pred", "{n},{y},{p},"), {}),
        (
            lines('"Actual\n(MW)","Forecast\r\n(MW)"', "{y},{p}"),
            {"y_true": "Actual (MW)", "y_pred": "Forecast (MW)"},
        ),
        (lines('A "title\ny_true,y_pred,"two\nlines"', "{y},{p},x"), {}),
        (lines(",y_true,y_pred", "2026-03-01 0{n}:00:00,{y},{p}"), {"time": "Unnamed: 0", "window": "1d"}),
        ("".join(map(json.dumps, OBJECTS)), {}),
        (" ".join(map(json.dumps, OBJECTS)) + "\n", {}),
        ("\n".join(json.dumps(each, indent=2) for each in OBJECTS), {}),
        ("{}\n{}\n{}{}\n{}\n{}".format(*map(json.dumps, OBJECTS)), {}),
    ],
)
def test_each_shape_gives_the_clean_result(tmp_path, monkeypatch, text, settings, block_bytes):
    monkeypatch.setattr(layouts, "BLOCK_BYTES", block_bytes)
    (tmp_path / "data").write_text(text, newline="")
    result, counts = read(tmp_path / "data", **settings)
    assert counts == {"rows.read": 6, "rows.counted": 6}
    assert_r2(result["r2"], exact_r2(PAIRS))


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text.replace(":", "", 1),
        lambda text: text[:24],
        lambda text: text.partition(":")[0] + ":",
    ],
)
def test_a_broken_object_among_others_costs_only_itself(tmp_path, indent, spoil):
    texts = [json.dumps(each, indent=indent) + "\n" * bool(indent) for each in OBJECTS]
    (tmp_path / "data").write_text("".join([*texts[:3], spoil(texts[0]), *texts[3:]]))
    assert read(tmp_path / "data")[1] == {"rows.read": 7, "rows.counted": 6, "rows.rejected.malformed": 1}


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (lines("y_true,y_pred", "{n},{y},{p}").encode(), {}, "have 3 cells and its header has 2"),
        (lines("y_true,y_pred,note", "{n},{y},{p},").encode(), {}, "have 4 cells and its header has 3"),
        (lines("id,y_true,y_pred", "{n},{y},{p},late").encode(), {}, "either the first column or the last"),
        (lines("réel;prévu", "{y};{p}").encode("cp1252"), {"y_true": "réel", "y_pred": "prévu"}, "encoding"),
    ],
)
def test_a_doubtful_header_is_refused(tmp_path, data, settings, message):
    (tmp_path / "data").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "data", **settings)


def test_only_the_last_row_of_a_file_can_be_its_total(tmp_path):
    rows = ["kind,y_true,y_pred,note\n", *(f"a,{n},{n},{'x' * 4000}\n" for n in range(1040))]
    sum_row = "Sum,1,1,"
    sum_row += "x" * (layouts.BLOCK_BYTES - len("".join(rows)) - len(sum_row) - 1) + "\n"
    (tmp_path / "a.csv").write_text("".join([*rows, sum_row, "b,2,2,\n"]))
    assert r2stream("run", tmp_path / "a.csv").stderr == "1,042 rows read: 1,042 counted\n"


def test_int96_times_do_not_wrap_around(tmp_path):
    times = pa.array(
        [datetime(2026, 3, 1)] * 4 + [datetime(9999, 12, 31), datetime(1, 1, 1)], pa.timestamp("us")
    )
    rows = pa.table({"ts": times, "y_true": [y for y, _ in PAIRS], "y_pred": [p for _, p in PAIRS]})
    pq.write_table(rows, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
    result, counts = read(tmp_path / "a.parquet", time="ts", window="1d")
    assert counts["rows.rejected.bad_time"] == 2
    assert_r2(result["r2"], exact_r2(PAIRS[:4]))


@pytest.mark.parametrize("source", [".", "table", "table/day=1", "table/*/*.parquet"])
@pytest.mark.parametrize(
    ("log", "kind"), [("_delta_log/0.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg")]
)
def test_a_tables_folder_is_refused(tmp_path, source, log, kind):
    for name in (log, "day=1/removed.parquet"):
        (tmp_path / "table" / name).parent.mkdir(parents=True)
        pq.write_table(pa.Table.from_pylist(OBJECTS), tmp_path / "table" / name)
    with pytest.raises(InputError, match=f"{kind} table"):
        read(tmp_path / source)


def test_arrow_streams_one_after_another(tmp_path):
    with (tmp_path / "data").open("wb") as file:
        for rows in (pa.Table.from_pylist(OBJECTS[:2]), pa.Table.from_pylist(OBJECTS[2:]).select([1, 0])):
            with pa.ipc.new_stream(file, rows.schema) as writer:
                writer.write_table(rows)
    assert_r2(read(tmp_path / "data")[0]["r2"], exact_r2(PAIRS))
    whole = (tmp_path / "data").read_bytes()
    assert_r2(r2stream("run", "-", stdin=whole).results[0]["r2"], exact_r2(PAIRS))
    assert "cannot read" in r2stream("run", "-", stdin=whole[:-20], status=2).stderr


def test_a_folder_reads_parts_and_links_and_names_what_it_leaves_out(tmp_path, caplog):
    names = [
        "part-00000",
        "preds-1-2026-03-01-10-00-00-3f2a",
        "a.log.2026-03-01T10:00:00",
        "b.psv",
        "c.jsonlines",
    ]
    for folder in ("in", "elsewhere"):
        (tmp_path / folder).mkdir()
    for name, record in zip([*names, "../elsewhere/d.csv"], OBJECTS, strict=True):
        (tmp_path / "in" / name).write_text(json.dumps(record))
    for name in ("e.txt", "README", "notes.md", "../outside.csv"):
        (tmp_path / "in" / name).write_text("y_true,y_pred\n1,100\n")
    for name, target in {"archive": "../elsewhere", "again": "../elsewhere", "up": ".."}.items():
        (tmp_path / "in" / name).symlink_to(target)
    assert_r2(read(tmp_path / "in")[0]["r2"], exact_r2(PAIRS))
    assert [message[:12] for message in caplog.messages] == ["files *.txt "]


def test_a_total_above_a_footer(tmp_path):
    text = lines("kind,y_true,y_pred", "a,{y},{p}") + "Total,210,207\n\nSource: sales,,\nPage 1"
    (tmp_path / "a.csv").write_text(text)
    assert read(tmp_path / "a.csv")[0]["n"] == 6
    done = r2stream("run", tmp_path / "a.csv")
    assert done.results[0]["n"] == 6 and "1 total_row" in done.stderr


def test_a_header_may_repeat_but_not_change(tmp_path):
    text = lines("id,y_true,y_pred", "{n},{y},{p}")
    (tmp_path / "a.csv").write_text(text * 2)
    assert read(tmp_path / "a.csv")[0]["n"] == 12
    (tmp_path / "a.csv").write_text(text + lines("id,y_pred,y_true", "{n},{p},{y}"))
    with pytest.raises(InputError, match="line 8 is a header with other columns"):
        read(tmp_path / "a.csv")
