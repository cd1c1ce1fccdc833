"""scikit-learn's and River's own checks, from their installed packages."""

import inspect
import math
from functools import partial

import numpy as np
import pytest
from river import (
    bandit,
    checks,
    datasets,
    evaluate,
    forest,
    linear_model,
    metrics,
    model_selection,
    optim,
    preprocessing,
    utils,
)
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


@pytest.mark.parametrize("multioutput", ["raw_values", "uniform_average", "variance_weighted"])
@pytest.mark.parametrize("force_finite", [True, False])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_negative_weights_give_scikit_learns_result(multioutput, force_finite):
    rng = np.random.default_rng(0)
    for centre in (1.0, 0.1, -1.0) * 5:
        y = rng.normal(1e3, 1, (12, 3)) * [1, 1e-3, 0]
        p = y + rng.normal(size=y.shape)
        options = {
            "multioutput": multioutput,
            "force_finite": force_finite,
            "sample_weight": rng.normal(centre, 1, 12),
        }
        np.testing.assert_allclose(r2_score(y, p, **options), regression.r2_score(y, p, **options), rtol=1e-9)


def test_negative_weights_at_their_limits():
    assert r2_score([1e200, 3e200], [1e200, 2e200], sample_weight=[-1, -1]) == pytest.approx(0.5)
    assert r2_score([0.1] * 3, [0.1, 0.1, 0.2], sample_weight=[3, -1, 5]) == 0
    with pytest.raises(ValueError, match="sum to zero"):
        r2_score([1, 2], [1, 3], sample_weight=[1, -1])
    for y, w in [([1, math.nan], [2, -1]), ([1, 2], [math.nan, -1]), ([1, 2], [1, -math.inf])]:
        with pytest.raises(ValueError, match=r"NaN|sample_weight"):
            r2_score(y, [1, 3], sample_weight=w)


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
    assert together[0].clone().get() == 0


@pytest.mark.parametrize("make", [R2, RollingR2])
def test_undefined_is_zero_as_in_river(make):
    ours, theirs = make(), metrics.R2()
    for pair in [(3, 1), (3, 2), (3, 3), (4, 3)]:
        assert ours.get() == theirs.get() == 0
        assert math.isnan(ours.report().r2)
        ours.update(*pair)
        theirs.update(*pair)
    assert ours.get() == pytest.approx(theirs.get())


def choosing(metric):
    models = [
        linear_model.LinearRegression(optim.SGD(rate), intercept_lr=rate) for rate in (1e-5, 1e-3, 0.05)
    ]
    policy = bandit.EpsilonGreedy(epsilon=0.2, burn_in=5, seed=1)
    return preprocessing.StandardScaler() | model_selection.BanditRegressor(models, metric, policy)


def voting(metric):
    return forest.ARFRegressor(
        3, metric=metric, aggregation_method="mean", disable_weighted_vote=False, seed=1
    )


@pytest.mark.parametrize("model", [choosing, voting])
def test_rivers_models_are_steered_as_by_its_own_metric(model):
    theirs, *ours = (
        evaluate.progressive_val_score(datasets.TrumpApproval().take(200), model(metric), metrics.MAE()).get()
        for metric in (metrics.R2(), R2(), RollingR2(500))
    )
    assert ours == pytest.approx([theirs] * 2)


def test_revert_refuses_and_names_the_way_out():
    rolling = utils.Rolling(R2, window_size=1)
    rolling.update(1, 2)
    with pytest.raises(NotImplementedError, match="RollingR2"):
        rolling.update(2, 3)
