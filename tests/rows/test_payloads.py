"""What serving systems write. Each recipe's flags are read from docs/payloads.md."""

import base64
import json
import re
import shlex
from datetime import UTC, datetime

import pyarrow as pa
import pytest
from deltalake import write_deltalake

from r2stream import Monitor, windowed_r2
from tests.support.command import ROOT, r2stream, write_lines
from tests.support.oracle import assert_r2, exact_r2, stream

RECORDS = stream(200)
PAIRS = list(enumerate(zip(RECORDS[::2], RECORDS[1::2], strict=True)))


def check_recipe(title, **places):
    """Run the command under that heading, with `places` in place of its sources."""
    section = (ROOT / "docs/payloads.md").read_text().split(f"## {title}\n")[1]
    words = shlex.split(re.search(r"```sh.*\n([^`]*)", section)[1].replace("\\\n", ""))
    names = [word.rstrip("/").split("/")[-1].split(".")[0] for word in words]
    done = r2stream(
        *(places.get(name, word) for name, word in zip(names, words, strict=True) if word != "r2stream"),
        "--drain",
    )
    assert done.results[-1]["n"] == len(RECORDS), done.stderr
    assert "skipped" not in done.stderr
    assert_r2(done.results[-1]["r2"], exact_r2([(each["y_true"], each["y_pred"]) for each in RECORDS]))


def outcomes(topics):
    labels = [{"id": f"r{number}", "y_true": [each["y_true"] for each in pair]} for number, pair in PAIRS]
    return topics.url(topics.filled(labels))


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_kserve(topics, version):
    topic, producer = topics.create(), topics.producer()
    for number, pair in PAIRS:
        values = [each["y_pred"] for each in pair]
        bodies = {"request": {"instances": [[1], [2]]}, "response": {"predictions": values}}
        if version == "v2":
            tensor = {"name": "p", "shape": [2, 1], "datatype": "FP64"}
            bodies = {
                "request": {"id": f"r{number}", "inputs": [tensor | {"data": [1, 2]}]},
                "response": {"id": f"r{number}", "outputs": [tensor | {"data": values}]},
            }
        for kind, body in bodies.items():
            headers = {"ce_id": f"r{number}", "ce_type": f"org.kubeflow.serving.inference.{kind}"}
            producer.produce(topic, json.dumps(body), headers=headers)
    producer.flush()
    check_recipe(f"KServe {version}", inferences=topics.url(topic), outcomes=outcomes(topics))


def captured_body(text, encoding):
    return {
        "data": base64.b64encode(text.encode()).decode() if encoding == "BASE64" else text,
        "encoding": encoding,
    }


def test_sagemaker(tmp_path, prefix):
    captured, truth = [], []
    requests = [pair for _, pair in PAIRS[:50]] + [[each] for each in RECORDS[100:]]
    for number, rows in enumerate(requests):
        # Only some callers set an inference id.
        ids = (
            {"eventId": f"e{number}", "inferenceId": f"r{number}"}
            if number % 3
            else {"eventId": f"r{number}"}
        )
        lines = "".join(f"{each['y_pred']}\n" for each in rows)
        output = {"endpointOutput": captured_body(lines, "BASE64" if number % 4 else "CSV")}
        captured.append(
            {"captureData": output, "eventMetadata": ids | {"inferenceTime": "2024-05-01T10:00:00Z"}}
        )
        label = captured_body("\n".join(str(each["y_true"]) for each in rows), "CSV")
        truth.append({"groundTruthData": label, "eventMetadata": {"eventId": f"r{number}"}})
    paths = [write_lines(tmp_path / f"{len(str(rows))}.jsonl", rows) for rows in (captured, truth)]
    prefix.put("capture/price/AllTraffic/2024/05/01/10/00-00-123-a1.jsonl", paths[0].read_bytes())
    prefix.put("groundtruth/2024/05/01/11/labels.jsonl", paths[1].read_bytes())
    check_recipe(
        "SageMaker",
        price=tmp_path / "state.db",
        capture=f"{prefix.url}/capture/",
        groundtruth=f"{prefix.url}/groundtruth/",
    )


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize(
    ("body", "path", "outputs"),
    [
        ("1.5,2.5,4,6", "", None),
        ("1.5\r\n2.5\r\n4\r\n6\r\n", "", None),
        ("1.5,2.5\n4,6", "", "a,b"),
        ('{"score": 1.5}\n{"score": 2.5}\r\n{"score": 4}\n{"score": 6}\n', ".score", None),
        ("[1.5, 2.5]\n[4, 6]", "", "a,b"),
        (
            '{"predictions": [{"score": 1.5}, {"score": 2.5},\n{"score": 4}, {"score": 6}]}',
            ".predictions[*].score",
            None,
        ),
    ],
)
def test_captured_bodies(body, path, outputs, as_json):
    output = captured_body(body, "BASE64")
    rows = [{"out": json.dumps(output) if as_json else output, "y_true": [1.5, 2.5, 4, 6]}]
    results = windowed_r2(rows, y_pred=f"out.data{path}", outputs=outputs, decimal=",")
    assert sum(results["n"].to_pylist()) == 4
    assert set(results["r2"].to_pylist()) == {1}


def test_databricks(prefix, state):
    table = [
        {
            "client_request_id": f"{number:03}",
            "request_time": datetime(2024, 5, 1, tzinfo=UTC),
            "status_code": 200,
        }
        | {"response": json.dumps({"predictions": [each["y_pred"]]})}
        for number, each in enumerate(RECORDS)
    ]
    failed = table[0] | {"status_code": 500, "response": "upstream error"}
    labels = [{"client_request_id": f"{n:03}", "y_true": each["y_true"]} for n, each in enumerate(RECORDS)]
    places = {name: f"{prefix.url}/{name}" for name in ("price_payload", "outcomes")}
    for url, rows in zip(places.values(), ([failed, *table], labels), strict=True):
        write_deltalake(url, pa.Table.from_pylist(rows), storage_options=prefix.direct)
    check_recipe("Databricks", price=state, **places)


def test_a_parallel_array_of_ids(tmp_path):
    batches = [
        {"items": [{"id": 2 * number + place, "price": each["y_pred"]} for place, each in enumerate(pair)]}
        for number, pair in PAIRS
    ]
    labels = [{"id": str(number), "y_true": each["y_true"]} for number, each in enumerate(RECORDS)]
    paths = [write_lines(tmp_path / f"{len(rows)}.jsonl", rows) for rows in (batches, labels)]
    check_recipe("Several predictions in one record", batches=paths[0], labels=paths[1])


def test_lists_of_unequal_length_cost_only_their_record():
    rows = {"y_true": [[1, 2], [3], [4, 6]], "y_pred": [[1, 2], [3, 3], [4, 5]]}
    with Monitor() as monitor:
        assert monitor.update(rows)["n"].to_pylist() == [4]
        assert monitor.counts["rows.rejected.unequal_lists"] == 1
    nested = {"out": [{"p": [[1.0], [2.0]]}], "y_true": [[1, 3]]}
    assert windowed_r2(nested, y_pred="out.p")["r2"].to_pylist() == [0.5]
