import json
import multiprocessing
import os
import resource
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from r2stream import Logger
from r2stream.api import log_channel
from tests.support.command import ROOT, Running, counts, r2stream
from tests.support.oracle import assert_r2, exact_r2, stream

RECORDS = stream(4000)
JOIN = ["--id", "id", "--time", "ts", "--label-time", "ts", "--max-delay", "1d", "--window", "30d"]


def work(logger, share):
    """Each worker labels the predictions of another."""
    for number in range(share, len(RECORDS), 8):
        logger.log_prediction(number, RECORDS[number]["y_pred"], RECORDS[number]["ts"], model="m")
        other = len(RECORDS) - 1 - number
        logger.log_label(str(other), RECORDS[other]["y_true"], RECORDS[other]["ts"])
    logger.close()
    os._exit(logger.dropped)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("target", ["folders", pytest.param("topics", marks=pytest.mark.slow)])
def test_four_forked_workers_and_their_replacements(request, tmp_path, state, target):
    places = [tmp_path / "predictions", tmp_path / "labels"]
    if target == "topics":
        topics = request.getfixturevalue("topics")
        places = [topics.url(topics.create(2)) for _ in places]
    command = ["run", places[0], "--labels", places[1], *JOIN, "--follow", "--state", state]
    with Logger(*places) as logger:
        for generation in (0, 4):
            with Running(*command) as run:
                fork = multiprocessing.get_context("fork")
                workers = [fork.Process(target=work, args=(logger, generation + n)) for n in range(4)]
                for worker in workers:
                    worker.start()
                for worker in workers:
                    worker.join(60)
                assert [worker.exitcode for worker in workers] == [0] * 4
                run.until(lambda read=500 * (generation + 4): counts(state).get("labels.read") == read)
                run.until(lambda: counts(state).get("predictions.read") == counts(state)["labels.read"])
    (result,) = r2stream("query", state).results
    assert result["n"] == len(RECORDS)
    assert_r2(result["r2"], exact_r2([(each["y_true"], each["y_pred"]) for each in RECORDS]))


def test_it_never_raises_and_counts_what_it_drops(tmp_path):
    (tmp_path / "blocked").write_text("a file, where a folder should be")
    with Logger(tmp_path / "blocked", tmp_path / "labels", max_queued=10) as logger:
        for number in range(100):
            logger.log_prediction(number, 1.0)
        circle = []
        circle.append(circle)
        logger.log_label("a", circle)
        logger.log_label("b", 2.0, time.time())
    logger.log_label("after closing", 1.0)
    assert logger.dropped == 102
    assert [file.read_text().count("\n") for file in (tmp_path / "labels").iterdir()] == [1]


def logged(folder):
    texts = [file.read_text() for file in sorted(folder.iterdir())]
    assert all(text.endswith("\n") for text in texts if text)
    return [json.loads(line) for text in texts for line in text.splitlines()]


def ids_in(records):
    return sorted(record["id"] for record in records)


@pytest.mark.parametrize("is_held_up", [False, True])
def test_it_logs_the_value_that_it_was_given(tmp_path, is_held_up):
    folder, out, more = tmp_path / "predictions", np.empty(1), {"n": []}
    if is_held_up:
        folder.touch()
    with Logger(folder, tmp_path / "labels") as logger:
        for number in range(100):
            out[0] = number
            more["n"][:] = [number]
            logger.log_prediction(number, out, more=more)
        if is_held_up:
            folder.unlink()
    assert [(each["y_pred"], each["more"]["n"]) for each in logged(folder)] == [
        ([n], [n]) for n in range(100)
    ]


def fill_the_disk(folder):
    with Logger(folder, folder) as logger:
        for room in (1000, 3000):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
            for number in range(100):
                logger.log_prediction(room + number, 1.0)
            channel = logger._channels[0]
            channel.flush(time.monotonic() + 20)
            with channel._sending:  # A retry has half a line in the file until it takes that back.
                assert room - 100 < sum(file.stat().st_size for file in folder.iterdir()) <= room
                assert logged(folder)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert logger.dropped == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_write_that_fails_part_way_loses_and_tears_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(log_channel, "_RETRY_S", 0.0)
    worker = multiprocessing.get_context("fork").Process(target=fill_the_disk, args=[tmp_path])
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0
    assert ids_in(logged(tmp_path)) == [*range(1000, 1100), *range(3000, 3100)]


def test_threads_share_a_logger_and_a_deleted_file_is_replaced(tmp_path):
    logger = Logger(folder := tmp_path / "predictions", tmp_path / "labels")
    logger.log_prediction("old", 1.0)
    shutil.rmtree(folder)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(logger.log_prediction, range(3000), range(3000)))
    logger.close()
    assert ids_in(logged(folder)) == list(range(3000))


def test_a_slow_disk_holds_up_only_one_call(tmp_path, monkeypatch):
    send = log_channel._Folder.send
    monkeypatch.setattr(log_channel, "_SLOW_S", 0.05)
    monkeypatch.setattr(log_channel._Folder, "send", lambda *given: (time.sleep(0.1), send(*given)))
    with Logger(tmp_path, tmp_path) as logger:
        began_s = time.monotonic()
        for number in range(100):
            logger.log_prediction(number, 1.0)
        assert time.monotonic() - began_s < 3
    assert ids_in(logged(tmp_path)) == list(range(100))


@pytest.fixture(params=["folder", pytest.param("topic", marks=pytest.mark.slow)])
def place(request, tmp_path):
    """The environment for `logging_app`, and a function that gives what it logged."""
    settings = {"PREDICTIONS": str(tmp_path / "predictions"), "LABELS": str(tmp_path / "labels")}
    options = {"cwd": ROOT, "env": os.environ | settings}
    if request.param == "folder":
        return options, lambda: logged(tmp_path / "predictions")
    topics = request.getfixturevalue("topics")
    options["env"]["PREDICTIONS"] = topics.url(topic := topics.create())
    return options, lambda: topics.results(topic)


@pytest.mark.parametrize(
    "method", ["fork", *(pytest.param(each, marks=pytest.mark.slow) for each in ("spawn", "forkserver"))]
)
def test_multiprocessing_workers_lose_nothing(place, method):
    options, read = place
    kinds = ["process", "executor", "joined"]
    if "://" not in options["env"]["PREDICTIONS"]:
        kinds += ["terminated", "abrupt"]
    command = [sys.executable, "-m", "tests.support.logging_app", method, *kinds]
    subprocess.run(command, check=True, timeout=120, **options)
    assert ids_in(read()) == sorted(f"{kind}-{n}" for kind in ["before", *kinds, "after"] for n in range(50))


GUNICORN = "gunicorn tests.support.logging_app:wsgi --bind fd://{} --workers 2 --max-requests 15"
UVICORN = "uvicorn tests.support.logging_app:asgi --fd {} --workers 2"


@pytest.mark.slow
@pytest.mark.parametrize(
    "server", [GUNICORN, GUNICORN + " --preload", UVICORN], ids=["gunicorn", "preload", "uvicorn"]
)
def test_a_web_server_loses_nothing_when_workers_are_replaced_or_stopped(place, server, tmp_path):
    options, read = place
    options["env"] |= {"HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", *server.format(listener.fileno()).split()]
        process = subprocess.Popen(command, pass_fds=[listener.fileno()], **options)
        try:
            with httpx.Client(timeout=60, trust_env=False, headers={"Connection": "close"}) as client:
                for number in range(60):
                    client.get(f"http://127.0.0.1:{listener.getsockname()[1]}/{number}").raise_for_status()
        finally:
            process.terminate()
            process.wait(60)
    records = read()
    assert ids_in(records) == sorted(map(str, range(60)))
    assert "gunicorn" not in server or len({record["pid"] for record in records}) >= 4


@pytest.mark.slow
def test_a_record_too_large_for_its_topic_is_counted_and_blocks_no_other(topics, tmp_path):
    with Logger(topics.url(topic := topics.create()), tmp_path) as logger:
        for number in range(3):
            logger.log_prediction(number, 1.0, note="x" * 2_000_000 * (number == 1))
    assert (ids_in(topics.results(topic)), logger.dropped) == ([0, 2], 1)
