"""`--fail-if`, as a CI job uses it."""

import pytest

from tests.support.command import EXAMPLE_JOB, r2stream


def test_it_exits_3_after_writing_every_result(tmp_path, state):
    out = tmp_path / "daily.jsonl"
    done = r2stream(*EXAMPLE_JOB, "--state", state, "--out", out, "--fail-if", "r2<0.8", status=3)
    assert "r2<0.8: r2 is 0." in done.stderr and "city=Lisbon" in done.stderr and out.stat().st_size
    r2stream("query", state, "--window", "1d", "--fail-if", "r2<0.8", status=3)
    r2stream("query", state, "--fail-if", "r2<0.8 for city=Oslo", "--fail-if", "invalid>5%")
    assert "no result" in r2stream("query", state, "--fail-if", "r2<0.8 for city=Olso", status=3).stderr


def test_an_undefined_score_fails():
    done = r2stream("run", "-", "--fail-if", "r2<0.8", stdin=b"y_true,y_pred\n1,1\n1,2\n", status=3)
    assert "undefined" in done.stderr and done.results[0]["n"] == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--follow", "--fail-if", "r2<0"], "a run that ends"),
        (["--fail-if", "r2<0 for model=a"], "needs --by model"),
    ],
)
def test_what_cannot_be_judged_is_refused(flags, message):
    assert message in r2stream(*EXAMPLE_JOB, *flags, status=2).stderr
