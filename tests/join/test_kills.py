"""`kill -9` of a join whose rows are on disk, among withdrawals and files that are forgotten."""

import random
import time

import pytest

from tests.support.command import Running, counts, r2stream, spilling, write_lines
from tests.support.crashes import crash_repeatedly
from tests.support.joins import DELAY_S, FLAGS, check, traffic

pytestmark = pytest.mark.slow


def test_at_random_moments_among_withdrawals_and_forgetting(topics, state, tmp_path):
    rng, (predictions, labels) = random.Random(0), traffic(3, 3000, 20_000)
    source, outcomes, out = topics.create(2), topics.create(2), topics.create()
    last_s = {row["id"]: row["at"] for row in labels if row["y_true"] is not None}
    # Each follows its id's last label, and comes before any of its predictions can expire.
    first_s = {str(row["id"]): row["ts"] for row in reversed(predictions)}
    withdrawn = {id_ for id_ in list(last_s)[::7] if last_s[id_] <= first_s.get(id_, 0) + DELAY_S}
    timed = [(row["ts"], source, row) for row in predictions] + [(row["at"], outcomes, row) for row in labels]
    timed += [(last_s[id_], outcomes, id_) for id_ in sorted(withdrawn)]
    messages = [(topic, record) for _, topic, record in sorted(timed, key=lambda each: each[0])]
    settings = [*FLAGS, "--max-delay", f"{DELAY_S}s", "--state", state, "--out", topics.url(out)]
    nothing, wrong_files = write_lines(tmp_path / "nothing.jsonl", []), []

    def read_a_wrong_file_and_forget_it():
        if rng.random() < 0.7:
            return
        read = counts(state)["predictions.read"]
        recent = predictions[max(read - 20, 0) : read]
        wrong = [{"id": str(row["id"]), "at": row["ts"] + 1, "y_true": 1e6 + read} for row in recent]
        wrong_files.append(path := write_lines(tmp_path / f"{len(wrong_files)}.jsonl", wrong))
        r2stream("run", nothing, "--labels", path, *settings, program=spilling(100))
        with Running("forget", state, path, program=spilling(100)):
            time.sleep(rng.uniform(0.5, 2))
        r2stream("forget", state, path, program=spilling(100))

    command = ["run", topics.url(source), "--labels", topics.url(outcomes), *settings]
    crash_repeatedly(topics, command, state, messages, read_a_wrong_file_and_forget_it, program=spilling(100))
    tally, standing = counts(state), [row for row in labels if row["id"] not in withdrawn]
    assert tally["labels.withdrawals"] == len(withdrawn) > 100 and tally["labels.forgotten"] > 0
    others = len(labels) - len(standing) + len(withdrawn) + 20 * len(wrong_files)
    check(topics.results(out), tally, predictions, standing, other_labels=others)
