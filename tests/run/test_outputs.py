"""Lists of values: several outputs, or several rows."""

import numpy as np
import pytest
from sklearn.datasets import load_linnerud
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from sklearn.model_selection import cross_val_predict

from r2stream import InputError, Monitor, StateError, windowed_r2
from tests.support.command import r2stream, write_lines

FEATURES, Y = load_linnerud(return_X_y=True)
P = cross_val_predict(LinearRegression(), FEATURES, Y)
NAMES = ["weight", "waist", "pulse"]
EXPECTED = pytest.approx(dict(zip(NAMES, r2_score(Y, P, multioutput="raw_values"), strict=True)))
RECORDS = [{"id": row, "y_true": Y[row].tolist(), "y_pred": P[row].tolist()} for row in range(len(Y))]


def scores(results):
    return {
        each["output"]: each["r2"] for each in (results if isinstance(results, list) else results.to_pylist())
    }


@pytest.mark.parametrize("shape", [(20, 3), (5, 4, 3), (5, 12), (20, 1, 3), (20, 3, 1)])
@pytest.mark.parametrize("spelt", [lambda values: values, str], ids=["arrow", "json"])
def test_named_outputs_match_scikit_learn(shape, spelt):
    rows = {
        name: list(map(spelt, values.reshape(shape).tolist()))
        for name, values in (("y_true", Y), ("y_pred", P))
    }
    assert scores(windowed_r2(rows, outputs=NAMES)) == EXPECTED


def test_the_command_stops_until_it_is_told(tmp_path):
    path = write_lines(tmp_path / "rows.jsonl", RECORDS)
    assert "--outputs rows" in r2stream("run", path, status=2).stderr
    assert (
        scores(r2stream("run", path, "--labels", path, "--id", "id", "--outputs", ",".join(NAMES)).results)
        == EXPECTED
    )


def test_outputs_through_a_join_with_an_id_and_a_weight_for_each_row(state):
    weights = np.arange(1.0, 21)
    predictions = {
        "id": np.arange(20).reshape(5, 4).tolist(),
        "w": weights.reshape(5, 4).tolist(),
        "y_pred": P.reshape(5, 4, 3).tolist(),
    }
    settings = {"id": "id", "weight": "w", "state": state}
    with Monitor(outputs="weight,waist,pulse", **settings) as monitor:
        monitor.add_predictions(predictions)
    with pytest.raises(StateError, match='outputs="weight,waist,pulse", not outputs="a,b,c"'):
        Monitor(outputs="a,b,c", **settings)
    with Monitor(outputs=NAMES, **settings) as monitor:
        found = scores(monitor.add_labels([*RECORDS, {"id": 3, "y_true": [1.0, 2.0]}]))
        assert [found[name] for name in NAMES] == pytest.approx(
            r2_score(Y, P, sample_weight=weights, multioutput="raw_values")
        )
        assert monitor.query(by=[])["r2_within"][0].as_py() == pytest.approx(
            r2_score(Y, P, sample_weight=weights, multioutput="variance_weighted")
        )
        assert monitor.counts["labels.rejected.unequal_lists"] == 1


def test_positions_that_differ_are_refused_in_spite_of_strays():
    strays = [{"y_true": [1e12, 0, None], "y_pred": [1, 2, 3]}, {"y_true": [0, 1e12, 0], "y_pred": [1, 2, 3]}]
    with pytest.raises(InputError, match=r'lists of 3 whose positions differ.*outputs="rows"'):
        windowed_r2([*strays, {"y_true": [1], "y_pred": [1]}, *RECORDS])
    with pytest.raises(InputError, match=r"3 values for each row.*outputs="):
        windowed_r2({"y_true": [Y.tolist()], "y_pred": [P.tolist()]})
    with Monitor(id="id") as monitor, pytest.raises(InputError, match="positions differ"):
        for record in RECORDS[:6]:
            monitor.add_predictions([record])


def test_rows_are_pooled_on_request_and_a_state_may_gain_the_word(state):
    with Monitor(state=state) as monitor:
        monitor.update(RECORDS[:1])
    with Monitor(state=state, outputs="rows") as monitor:
        assert monitor.update(RECORDS[1:])["r2"][0].as_py() == pytest.approx(r2_score(Y.ravel(), P.ravel()))


def test_batches_of_rows_need_no_flag():
    rng = np.random.default_rng(0)
    for _ in range(100):
        draw = rng.choice([rng.normal, rng.lognormal, rng.standard_cauchy, rng.poisson])
        y = draw(size=(rng.choice([2, 3, 5, 20, 300]), rng.choice([2, 3, 32]))).tolist()
        assert windowed_r2({"y_true": y, "y_pred": y})["n"][0].as_py() == np.size(y)
    for count in [3, 4, 5, 8] * 10:  # Neighbours in a batch are alike.
        y = np.sin(np.linspace(0, 9, 500) + rng.uniform(0, 7, (count, 1))).tolist()
        assert windowed_r2({"y_true": y, "y_pred": y})["n"][0].as_py() == np.size(y)
    assert windowed_r2(RECORDS[:1] * 50)["n"][0].as_py() == 150
    ids = np.arange(60).reshape(20, 3).tolist()
    with Monitor(id="id") as monitor:
        monitor.add_predictions({"id": ids, "y_pred": P.tolist()})
        assert monitor.counts["predictions.waiting"] == 60


@pytest.mark.parametrize("outputs", ["a,a", "a,,b"])
def test_names_must_differ(outputs):
    with pytest.raises(InputError, match="a different name for each position"):
        windowed_r2(RECORDS, outputs=outputs)
