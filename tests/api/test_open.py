"""Reading a state from Python, and plots."""

import tomllib

import numpy as np
import pytest
from plotly.graph_objects import Figure

import r2stream
from r2stream import InputError, Logger, Monitor, RollingR2, StateError
from tests.support.command import ROOT
from tests.support.served import recent_rows

ROWS = recent_rows(40)


def test_it_follows_a_running_monitor_and_gives_the_same_answers(state):
    first, rest = (
        {name: own[part] for name, own in ROWS.items()} for part in (slice(6000), slice(6000, None))
    )
    with Monitor("ts", "5m", "1m", "city", state, name="price", baseline="y_pred") as monitor:
        monitor.update(first)
        opened = r2stream.open(state)
        assert opened.counts["rows.read"] == 6000
        monitor.update(rest)
        assert opened.counts == monitor.counts
        assert opened.query("10m", by=[])["r2"] == monitor.query("10m", by=[])["r2"]
        assert opened.explain()["sentence"] == monitor.explain()["sentence"]
        assert opened.compare()["verdict"] == monitor.compare()["verdict"]
        assert opened.plot().data == monitor.plot().data
        assert repr(opened).endswith(repr(monitor).removeprefix("<Monitor"))
    assert "name='price'" in repr(opened) and "12,000 rows read" in repr(opened)
    with pytest.raises(StateError, match="no state file"):
        r2stream.open(state.with_name("other.db"))


def test_a_plot_draws_what_a_query_gives(state):
    with Monitor("ts", "5m", "1m", "city", state) as monitor:
        monitor.update(ROWS)
        figure = monitor.plot("rmse", by="city", where="city=Lisbon")
        (line,) = [trace for trace in figure.data if trace.name == "city=Lisbon" and not trace.line.dash]
        assert isinstance(figure, Figure)
        assert np.allclose(line.y, monitor.query("5m", where="city=Lisbon")["rmse"])
        assert len({trace.name for trace in monitor.plot(by="city").data if trace.name}) == 3
        for name in ("predicted", "errors"):
            assert [trace.name for trace in monitor.plot(name).data] == ["reference", "explained"]
        for wrong, message in (({"figure": "x"}, "is one of"), ({"where": "city=x"}, "no rows")):
            with pytest.raises(InputError, match=message):
                monitor.plot(**wrong)


def test_reprs_and_the_version(tmp_path):
    score = RollingR2(size=10)
    for pair in ((1, 1), (2, 3), (3, 3)):
        score.update(*pair)
    assert repr(score) == "<RollingR2(size=10): R² 0.5 over 3 rows>"
    with Logger(tmp_path / "p", tmp_path / "l") as logger:
        assert repr(logger).endswith("/l'): 0 dropped>")
    assert r2stream.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert "open" not in r2stream.__all__
