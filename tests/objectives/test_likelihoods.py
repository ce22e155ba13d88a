import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive
from scipy import optimize, special, stats
from sklearn.datasets import make_blobs, make_moons
from sklearn.metrics import log_loss
from support import BRIEF, Dense, fit_briefly, held_values, log_joint, randn, short_run, slow, tensor, wave

from pyro_msgp import (
    MultiscaleClassifier,
    MultiscaleModel,
    MultiscaleRegressor,
    log_density,
    run_map,
    run_nuts,
    run_svi,
    to_arviz,
)

X, y = wave(80)
HELD = {key: value for key, value in held_values().items() if key != "noise_std"}
TARGETS = {
    "bernoulli": (y + 0.5 * wave(80, seed=1)[1] > 0).double(),
    "categorical": torch.bucketize(y + 0.5 * wave(80, seed=1)[1], tensor([-0.5, 0.5])).double(),
    "poisson": torch.from_numpy(np.random.default_rng(0).poisson(np.exp(1 + y.numpy()))).double(),
    "student_t": y + 5 * (torch.arange(80) % 20 == 0),
}


@pytest.mark.parametrize("objective", ["evidence", "vfe", "tight"])
def test_laplace_with_a_normal_likelihood_is_the_collapse(objective):
    def normal(f):
        return dist.Normal(f, pyro.sample("noise_std", dist.LogNormal(tensor(-1.0), 1.0)))

    shared = {"y": y, "objective": objective, "collapsed": True}
    priors = {"intercept": dist.Normal(0.0, 2.0), "variance": 1.5}
    own = MultiscaleModel(X, 4, likelihood=normal, priors=priors, **shared)
    exact = MultiscaleModel(X, 4, priors=priors | {"noise_std": dist.LogNormal(-1.0, 1.0)}, **shared)
    values = {
        "centers": HELD["centers"],
        "lengthscale": tensor([0.6]),
        "log_width": randn(4, 1),
        "noise_std": tensor(0.3),
    }
    values = {key: value.clone().requires_grad_() for key, value in values.items()}
    found, expected = (log_joint(model, values, X, y) for model in (own, exact))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, list(values.values())) for each in (found, expected)))


@pytest.mark.parametrize("name", TARGETS)
def test_laplaces_gradient_follows_the_mode(name):
    model = MultiscaleModel(X, 4, y=TARGETS[name], likelihood=name, collapsed=True, objective="tight")
    target = log_density(model, X, TARGETS[name])
    z = (0.2 * randn(len(target.start))).requires_grad_()
    assert torch.autograd.gradcheck(target, z, eps=1e-4, atol=1e-3, rtol=1e-3, fast_mode=True)


@pytest.mark.parametrize("name", TARGETS)
def test_map_is_the_dense_penalized_likelihood(name):
    targets, dense, k = TARGETS[name].numpy(), Dense(**held_values()), 3 if name == "categorical" else 1
    log_likelihood = {
        "bernoulli": lambda f: stats.bernoulli.logpmf(targets, special.expit(f[0])),
        "categorical": lambda f: special.log_softmax(f, 0)[targets.astype(int), range(80)],
        "poisson": lambda f: stats.poisson.logpmf(targets, np.exp(f[0])),
        "student_t": lambda f: stats.t.logpdf(targets, 4, f[0], 0.3),
    }[name]

    def loss(flat):
        weights = flat.reshape(k, 4)
        return (
            0.5 * (weights @ dense.gram.numpy() * weights).sum()
            - log_likelihood(weights @ dense.values(X).numpy().T).sum()
        )

    expected = optimize.minimize(loss, np.zeros(4 * k), tol=1e-8).x
    priors = HELD | {"intercept": 0.0} | ({"df": 4.0, "noise_std": 0.3} if name == "student_t" else {})
    for collapsed in (False, True):
        model = MultiscaleModel(X, y=targets, likelihood=name, priors=priors, collapsed=collapsed)
        np.testing.assert_allclose(
            run_map(model, X, targets, tol=1e-9).samples["weights"].ravel(), expected, atol=1e-3
        )


@pytest.mark.parametrize(
    ("run", "options"), [(run_nuts, {"num_chains": 1, "num_warmup": 100}), (run_svi, {"batch_size": 20})]
)
@pytest.mark.slow
def test_a_posterior_against_quadrature(run, options):
    one = HELD | {"centers": [[0.8]], "sigma": 0.3, "intercept": 0.0}
    dense, grid = (
        Dense(tensor([[0.8]]), tensor([[0.3]]), HELD["lengthscale"], tensor(1.5), 1),
        torch.linspace(-5, 10, 2000).double(),
    )
    log_posterior = dist.Bernoulli(logits=grid[:, None] * dense.values(X).T).log_prob(TARGETS["bernoulli"]).sum(1)
    weights = (log_posterior - 0.5 * dense.gram[0] * grid**2).softmax(0)
    mean = weights @ grid
    std = (weights @ (grid - mean) ** 2).sqrt()
    model = MultiscaleModel(X, likelihood="bernoulli", priors=one)
    draws = run(model, X, TARGETS["bernoulli"], random_state=0, **options).samples["weights"]
    assert abs(draws.mean() - mean) < 0.25 * std
    assert abs(draws.std() / std - 1) < 0.15


@pytest.mark.parametrize("name", [slow("bernoulli"), "categorical", "poisson", slow("student_t")])
@pytest.mark.parametrize(
    ("run", "options"),
    [(run_nuts, BRIEF["nuts"] | {"max_tree_depth": 3}), (run_svi, BRIEF["svi"] | {"batch_size": 20})],
)
def test_every_likelihood_samples_and_predicts(name, run, options):
    model = MultiscaleModel(X, 2, y=TARGETS[name], likelihood=name)
    with short_run():
        result = run(model, X, TARGETS[name], random_state=0, **options)
    draws = {key: value.numpy() for key, value in result.samples.items()}
    values = np.exp(-((X.numpy().T - draws["centers"]) ** 2) / (2 * draws["sigma"]))
    f = draws["weights"].reshape(len(values), -1, 2) @ values + draws["intercept"].reshape(len(values), -1, 1)
    targets = TARGETS[name].numpy()
    expected = {
        "bernoulli": lambda: stats.bernoulli.logpmf(targets, special.expit(f[:, 0])),
        "categorical": lambda: special.log_softmax(f, 1)[:, targets.astype(int), range(80)],
        "poisson": lambda: stats.poisson.logpmf(targets, np.exp(f[:, 0])),
        "student_t": lambda: stats.t.logpdf(targets, draws["df"][:, None], f[:, 0], draws["noise_std"][:, None]),
    }[name]()
    data = to_arviz(result)
    # So brief a run of SVI has too few draws for its test.
    assert ("log_likelihood" in data) == (run is run_nuts)
    if run is run_nuts:
        np.testing.assert_allclose(data["log_likelihood"]["obs"][0], expected, atol=1e-8)
    for parallel in (False, True):
        new = Predictive(model, result.samples, parallel=parallel)(X[:7])
        assert new["obs"].shape == (len(f), 7)
        np.testing.assert_allclose(new["mean"].reshape(len(f), 7, -1), f[..., :7].swapaxes(1, 2), atol=1e-8)


@pytest.mark.slow
def test_student_t_shrugs_off_outliers():
    errors = [
        np.mean(
            (
                MultiscaleRegressor(4, likelihood=name, random_state=0).fit(X, TARGETS["student_t"]).predict(X)
                - np.sin(2 * X[:, 0].numpy())
            )
            ** 2
        )
        for name in ("student_t", "gaussian")
    ]
    assert errors[0] < 0.1 * errors[1]


@pytest.mark.parametrize(
    ("options", "targets", "message"),
    [
        ({"likelihood": "poisson"}, y, "counts.*row 0"),
        ({"likelihood": "bernoulli"}, TARGETS["categorical"], "0 or 1"),
        ({"likelihood": "categorical"}, None, "needs y="),
        ({"likelihood": "poisson", "objective": "fitc"}, None, "needs Gaussian noise"),
        ({"likelihood": "poisson", "priors": {"noise_std": 1.0}}, None, "no entry 'noise_std'"),
    ],
)
def test_mistakes_are_named(options, targets, message):
    with pytest.raises(ValueError, match=message):
        MultiscaleModel(X, 2, y=targets, **options)


class TestClassifier:
    @pytest.mark.slow
    def test_probabilities_are_calibrated(self):
        rows, labels = make_moons(3300, noise=0.3, random_state=0)
        classifier = MultiscaleClassifier(4, random_state=0).fit(rows[:300], labels[:300])
        p, truth = classifier.predict_proba(rows[300:])[:, 1], labels[300:]
        assert classifier.score(rows[300:], truth) > 0.89
        for band in (p < 0.2, p > 0.8):
            assert p[band].mean() == pytest.approx(truth[band].mean(), abs=0.04)

    @pytest.mark.parametrize("inference", [slow("map"), "svi", "nuts"])
    def test_several_classes_share_a_basis(self, inference):
        rows, numbers = make_blobs(45, centers=[[0, 0], [6, 0], [0, 6]], random_state=0)
        labels = pd.Series(numbers).map({0: "pear", 1: "apple", 2: "fig"}).astype("category")
        classifier = fit_briefly(MultiscaleClassifier, rows, labels, 3, inference)
        assert classifier.centers_.shape == (3, 2)
        assert classifier.score(rows, labels) > 0.95
        np.testing.assert_allclose(classifier.predict_proba(rows).sum(1), 1)
        assert classifier.to_arviz()["posterior"]["weights"].coords["class"].values.tolist() == [
            "apple",
            "fig",
            "pear",
        ]

    @pytest.mark.parametrize(
        ("labels", "message"),
        [
            (["a", "a", "a"], "only one class"),
            ([0.5, 1.0, 2.0], "continuous"),
            (["Yes", "no", "yes "], "'Yes' and 'yes '"),
            (["a", None, "b"], "NaN in row 1"),
            (["a", "b", np.nan], "NaN in row 2"),
            (np.array([1, "a", "b"], object), "one type"),
        ],
    )
    def test_bad_labels_are_named(self, labels, message):
        with pytest.raises(ValueError, match=message):
            MultiscaleClassifier(2).fit([[0.0], [1.0], [2.0]], labels)


@pytest.mark.slow
def test_held_out_rows_sharpen_a_timid_classifier():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(3200, 8))
    labels = rng.random(3200) < 1 / (1 + np.exp(-3 * rows.sum(1)))
    # A named objective holds no rows out.
    timid, calibrated = (
        fit_briefly(MultiscaleClassifier, rows[:200], labels[:200], 2, objective=name, max_iter=60)
        for name in ("tight", "auto")
    )
    losses = [log_loss(labels[200:], each.predict_proba(rows[200:])) for each in (timid, calibrated)]
    assert calibrated.objective_ == "tight"
    assert losses[1] < 0.9 * losses[0]
    np.testing.assert_allclose(
        calibrated.to_predictor().predict_proba(rows), calibrated.predict_proba(rows), atol=1e-7
    )
