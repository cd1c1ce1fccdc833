"""The compiled readers against Python's own."""

import json
import random
from datetime import datetime

import numpy as np
import pyarrow as pa
import pytest

from r2stream import InputError
from r2stream.text import json_scan
from r2stream.text.buffers import raw_values, text_array, text_buffers
from r2stream.text.fingerprints import fingerprints
from r2stream.text.numbers import find_decimal_mark, to_floats
from r2stream.text.times import NO_TIME, TimeReader


def test_numbers_are_the_nearest_float():
    rng = np.random.default_rng(0)
    values = (rng.normal(size=4000) * 10.0 ** rng.integers(-12, 22, 4000)).tolist()
    texts = [
        form.format(value) for value in values for form in ("{!r}", "{:.3f}", "{:.15g}", "{:.25f}", "{:+E}")
    ]
    texts += ["9007199254740993", "1e999", "1e-999", "-inf", "Infinity", ".5", "5.", " 7 ", "0" * 30 + "1"]
    assert to_floats(pa.array(texts), "y").tolist() == [float(text) for text in texts]


@pytest.mark.parametrize(
    ("mark", "texts"),
    [
        (".", ["-1,234.5", "−1 234.5", "-1'234.50", "-1.2345E3"]),
        (",", ["-1.234,5", "-1\u00a0234,5", "-1\u202f234,5", "-1234,5"]),
        (".", ["-$1,234.50", "($1,234.50)", " $ (1,234.5) ", "-123450.0%"]),
        (".", ["-１２３４.５", "－１，２３４．５", "￥-1234.5", "-1234.５０"]),
        (",", ["-1.234,50 €", "-1.234,5\u00a0€", "£-1234,5", "(1.234,5)"]),
    ],
)
def test_local_numbers(mark, texts):
    assert find_decimal_mark([pa.array(texts)], "f", point_is_likely=True) == mark
    assert to_floats(pa.array(texts), "y", mark).tolist() == [-1234.5] * 4
    assert np.isnan(
        to_floats(
            pa.array(["1,23,4.5", "1.2.3", "12 34", "abc", "1e", "--1", ".", "0x10", "1$2", "5²"]), "y", mark
        )
    ).all()


@pytest.mark.parametrize(
    ("texts", "likely"), [(["1,234", "12"], True), (["1.234", "12"], False), (["1.5", "2,5"], True)]
)
def test_doubtful_numbers_name_the_flag(texts, likely):
    assert find_decimal_mark([pa.array(texts)], "f", point_is_likely=likely, given=",") == ","
    with pytest.raises(InputError, match="--decimal"):
        find_decimal_mark([pa.array(texts)], "f", point_is_likely=likely)


@pytest.mark.parametrize(
    "text",
    [
        *(
            "2024-03-15T13:30:00Z",
            "2024-03-15 13:30",
            "2024-03-15T14:30:00.000000000+01:00",
            "2024-03-15 08:30:00-05",
        ),
        *(
            "2024-03-15T19:00:00+0530",
            "2024/3/15 13:30:00 UTC",
            "20240315T133000Z",
            "15.03.2024 13:30",
            "3/15/24 1:30 PM",
        ),
        *(
            "15-Mar-2024 13:30",
            "March 15th, 2024 1:30:00 pm",
            "Fri, 15 Mar 2024 13:30:00 GMT",
            "Fri Mar 15 13:30:00 2024",
        ),
        *(
            "15/Mar/2024:13:30:00 +0000",
            "2024-03-15T14:30+01:00[Europe/Paris]",
            "1710509400",
            "1710509400.0",
            "1710509400000",
        ),
        *("1710509400000000", "1710509400000000000", "1.7105094e9"),
    ],
)
def test_spellings_of_one_time(text):
    assert TimeReader().read(pa.array([text]), "t").tolist() == [1_710_509_400_000_000]


def test_iso_times_match_python():
    rng = random.Random(0)
    times = [datetime.fromtimestamp(rng.uniform(-9e9, 9e9)).astimezone() for _ in range(3000)]
    found = TimeReader().read(pa.array([time.isoformat() for time in times]), "t")
    assert found.tolist() == pa.array(times).cast(pa.int64()).to_pylist()


def test_unreadable_times():
    texts = [
        "2023-02-29",
        "2024-13-01",
        "2024-01-01 24:01",
        "13.01.2024 08:00-09:00",
        "2024-01-01 08:00 - 09:00 PST",
        "2024-01-01 10:00 PST",
        "9999-12-31",
        "soon",
        "",
        None,
        "12:30",
        "9" * 25,
    ]
    assert TimeReader().read(pa.array(texts), "t").tolist() == [NO_TIME] * len(texts)


@pytest.mark.parametrize(
    ("values", "settled", "day"),
    [
        (["01/02/2024"], "dmy", "2024-02-01"),
        (["01/02/2024"], "%m/%d/%Y", "2024-01-02"),
        (["20240131"], "ymd", "2024-01-31"),
        ([45322], "excel", "2024-01-31"),
    ],
)
def test_doubtful_times_name_the_flag(values, settled, day):
    with pytest.raises(InputError, match="--time-format"):
        TimeReader().read(pa.array(values), "t")
    assert TimeReader(time_format=settled).read(pa.array(values), "t")[0] == np.datetime64(day, "us").astype(
        int
    )


def random_json(rng, depth=0):
    kind = rng.randrange(4 if depth > 2 else 6)
    if kind < 4:
        text = "".join(rng.choices('ab"\\/\n\té€😀{[,', k=rng.randrange(12)))
        return [
            rng.uniform(-1e3, 1e3) * 10 ** rng.randint(-20, 20),
            rng.choice([None, True, False, 0, -7, float("inf")]),
            text,
            text,
        ][kind]
    values = [random_json(rng, depth + 1) for _ in range(rng.randrange(4))]
    return values if kind == 4 else dict(zip(rng.sample(["a", "b", "é", "c"], 4), values, strict=False))


def mutated(rng, data, alphabet=b'{}[]",:\\ 0-.eEnu'):
    data = bytearray(data)
    for _ in range(rng.randrange(3)):
        place = rng.randrange(len(data) + 1)
        data[place : place + rng.randrange(3)] = bytes(rng.choices(alphabet, k=rng.randrange(3)))
    return bytes(data)


def test_json_scanner_agrees_with_python_on_whole_and_broken_documents():
    rng = random.Random(0)
    styles = [{}, {"ensure_ascii": False}, {"indent": 1}, {"separators": (",", ":")}]
    documents = [
        mutated(
            rng, json.dumps({"a": random_json(rng), "é": random_json(rng)}, **rng.choice(styles)).encode()
        )
        for _ in range(20_000)
    ]
    offsets, data = text_buffers(text_array(documents))
    found, faults = json_scan.member_values(data, offsets[:-1], offsets[1:], ["a"])
    columns = [values.text for values in found]
    assert 4000 < np.count_nonzero(faults) < 16_000
    for document, value, fault in zip(documents, raw_values(columns[0]), faults, strict=True):
        try:
            expected = json.loads(document.decode(errors="surrogateescape"))
        except ValueError:
            expected = None
        assert isinstance(expected, dict) == (fault == json_scan.WHOLE), document
        wanted = (expected or {}).get("a") if isinstance(expected, dict) else None
        if isinstance(wanted, str):
            assert any(0xD800 <= ord(char) < 0xE000 for char in wanted) or value == wanted.encode(), document
        else:
            assert (value and json.loads(value.decode(errors="surrogateescape"))) == wanted, document


def test_json_elements():
    lists = json_scan.elements(pa.array(['[1, "a,b" ,[2,3], null]', "[]", "7", "[1,", None]))
    assert lists.to_pylist() == [["1", "a,b", "[2,3]", None], [], ["7"], ["[1,"], [None]]


def test_fingerprints_tell_near_values_apart():
    texts = {"x" * length + tail for length in range(40) for tail in ("", "\0", "a", "b")} | {
        f"{n:036d}" for n in range(50_000)
    }
    prints = fingerprints(pa.array([*texts, None]))
    assert len(np.unique(prints, axis=0)) == len(texts) + 1
    assert len(np.unique(fingerprints(pa.array(["ab", "a", "c"]), pa.array(["c", "bc", "ab"])), axis=0)) == 3


@pytest.mark.parametrize("texts", [["1.125", "2.250"], ["1,125", "2,250", "2.5"]])
def test_a_file_that_is_in_doubt_under_the_flag_is_refused(texts):
    with pytest.raises(InputError, match="thousands"):
        find_decimal_mark([pa.array(texts)], "f", point_is_likely=True, given=",")


def test_a_point_between_commas_is_decimal_whatever_the_flag():
    texts = [pa.array(["1.125"])]
    assert find_decimal_mark(texts, "f", point_is_likely=True, given=",", is_comma_separated=True) == "."
