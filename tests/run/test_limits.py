"""The limits of docs/limits.md that a file or a flag can reach, under a cap on memory and time."""

import gzip
import json
import resource
import time

import pytest

from tests.support.command import r2stream

pytestmark = pytest.mark.slow
CAP_BYTES, CAP_S = 1500 << 20, 30
HEADER = "ts,model,y_true,y_pred\n"
GOOD = "60,a,1,1\n61,a,2,3\n"
GOOD_JSON = '{"y_true": 1, "y_pred": 1}\n'


def nested(depth):
    return GOOD_JSON + f'{{"y_true": 2, "y_pred": 3, "x": {"[" * (depth - 1)}{"]" * (depth - 1)}}}\n'


def padded(size):
    return GOOD_JSON + json.dumps({"y_true": 2, "y_pred": 3, "x": "x" * size}) + "\n"


def segments(count):
    return HEADER + "".join(f"60,m{number},1,2\n" for number in range(count))


def one_id(count):
    return HEADER + "".join(f"{number},a,1,2\n" for number in range(count))


BY, JOIN = "--by model", "--time ts --time-format s --labels FILE --id model"
CASES = {
    "segments at": (lambda: segments(100_000), BY, 0, "100,000 counted"),
    "segments past": (lambda: segments(3_000_000), BY, 2, '"model" alone'),
    "segment value at": (lambda: f"{HEADER}60,{'x' * 1024},1,1\n", BY, 0, "1 counted"),
    "segment value past": (lambda: f"{HEADER}60,{'x' * 1025},1,1\n", BY, 2, "too long"),
    "steps at": (
        lambda: HEADER + GOOD + "99000,a,3,3\n",
        "--time ts --time-format s --window 100000s --step 1s",
        0,
        "3 counted",
    ),
    "steps past": (lambda: HEADER + GOOD, "--time ts --window 100001s --step 1s", 2, "100,000 steps"),
    "step past": (lambda: HEADER + GOOD, "--time ts --window 9ms", 2, "10ms"),
    "length at": (lambda: HEADER + GOOD, "--time ts --time-format s --window 36500d", 0, "2 counted"),
    "length past": (lambda: HEADER + GOOD, "--time ts --window 36501d", 2, "100 years"),
    "times": (
        lambda: HEADER + "".join(f"{year}-06-01,a,1,2\n" for year in (1677, 1678, 1970, 2261, 2262)),
        "--time ts --window 1m --step 10ms",
        0,
        "3 counted, 2 skipped",
    ),
    "line at": (lambda: padded((16 << 20) - 100), "", 0, "2 counted"),
    "line past": (lambda: padded(300 << 20), "", 2, "16 MiB"),
    "open quote": (lambda: f'{HEADER}60,"a,1,1\n' + GOOD * 200_000, "", 0, "400,000 counted, 1 skipped"),
    "many open quotes": (lambda: HEADER + ('60,"a,1,1\n' + GOOD) * 200_000, "", 0, "400,000 counted"),
    "header at": (lambda: "title\n" * 99 + HEADER + GOOD, "", 0, "2 counted"),
    "header past": (lambda: "title\n" * 100 + HEADER + GOOD, "", 2, 'no field "y_'),
    "array at": (lambda: f"[{','.join([GOOD_JSON] * 9_000_000)}]", "", 0, "9,000,000 counted"),
    "array past": (lambda: f"[{','.join([GOOD_JSON] * 10_000_000)}]", "", 2, "256 MiB"),
    "nesting at": (lambda: nested(64), "", 0, "2 counted"),
    "nesting past": (lambda: nested(1_000_000), "", 0, "1 too_deep"),
    "path past": (lambda: GOOD_JSON, "--y-pred y" + ".a" * 20_000, 2, "64 steps"),
    "one id at": (lambda: one_id(10_000), JOIN, 0, "10,000 paired"),
    "one id past": (lambda: one_id(1_000_000), JOIN, 0, "990,000 crowded_id"),
}


def cap_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))


@pytest.mark.parametrize("name", CASES)
def test_limit(tmp_path, name):
    content, flags, status, message = CASES[name]
    (path := tmp_path / "rows").write_bytes(gzip.compress(content().encode(), 1))
    words = [path if word == "FILE" else word for word in flags.split()]
    started_s = time.monotonic()
    done = r2stream(
        "run", path, *words, "--out", tmp_path / "out.parquet", status=status, preexec_fn=cap_memory
    )
    assert message in done.stderr
    assert time.monotonic() - started_s < CAP_S
