import multiprocessing
import os
import time

import pytest

from r2stream import Logger
from tests.support.command import Running, counts, r2stream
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
@pytest.mark.parametrize("target", ["folders", "topics"])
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
