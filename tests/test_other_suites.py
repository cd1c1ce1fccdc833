"""scikit-learn's and River's own checks, from their installed packages."""

import inspect
import math
from functools import partial

import pytest
from river import checks, datasets, evaluate, linear_model, metrics, preprocessing, utils
from sklearn.metrics.tests import test_common as common
from sklearn.metrics.tests import test_regression as regression

from r2stream import r2_score
from r2stream.river import R2, RollingR2


@pytest.mark.parametrize(
    "name",
    [
        "regression_metrics",
        "multioutput_regression",
        "regression_metrics_at_limits",
        "regression_multioutput_array",
        "regression_custom_weights",
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_scikit_learn_regression_tests(monkeypatch, name):
    monkeypatch.setattr(regression, "r2_score", r2_score)
    getattr(regression, f"test_{name}")()


def test_scikit_learn_single_sample():
    regression.test_regression_single_sample(r2_score)


@pytest.mark.parametrize(
    "name",
    [
        "not_symmetric_metric",
        "sample_order_invariance",
        "format_invariance_with_1d_vectors",
        "multioutput_number_of_output_differ",
        "multioutput_regression_invariance_to_dimension_shuffling",
        "regression_sample_weight_invariance",
    ],
)
def test_scikit_learn_common_tests(monkeypatch, name):
    monkeypatch.setitem(common.ALL_METRICS, "r2_score", partial(r2_score, multioutput="variance_weighted"))
    getattr(common, f"test_{name}")("r2_score")


def test_r2_score_signature_and_refusals():
    assert list(inspect.signature(r2_score).parameters) == list(
        inspect.signature(regression.r2_score).parameters
    )
    for bad in ([1, math.nan], [1, math.inf], [1]):
        with pytest.raises(ValueError, match=r"NaN|infinity|rows"):
            r2_score([1, 2], bad)
    assert r2_score([1e200, 3e200], [1e200, 2e200]) == pytest.approx(0.5)


@pytest.mark.parametrize("metric", [R2(), RollingR2(5)], ids=type)
@pytest.mark.parametrize(
    "check",
    [
        "repr",
        "str",
        "clone_same_class",
        "clone_is_idempotent",
        "init_has_default_params_for_tests",
        "init_default_params_are_not_mutable",
        "doc",
        "clone_changes_memory_addresses",
        "mutate_can_be_idempotent",
    ],
)
def test_river_general_checks(metric, check):
    getattr(checks.common, f"check_{check}")(metric)


def test_in_progressive_validation_beside_rivers_own():
    model = preprocessing.StandardScaler() | linear_model.LinearRegression(intercept_lr=0.1)
    together = R2() + metrics.R2() + RollingR2(2000) + RollingR2(50)
    ours, theirs, long, short = evaluate.progressive_val_score(
        datasets.TrumpApproval(), model, together
    ).get()
    assert [ours, long] == pytest.approx([theirs] * 2, abs=1e-10)
    assert short != pytest.approx(ours)
    assert R2().bigger_is_better
    assert math.isnan(together[0].clone().get())


def test_revert_refuses_and_names_the_way_out():
    rolling = utils.Rolling(R2, window_size=1)
    rolling.update(1, 2)
    with pytest.raises(NotImplementedError, match="RollingR2"):
        rolling.update(2, 3)
