import pyro.contrib.gp as gp
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from support import Dense, held_values, log_joint, rand, randn, rbf, slow, tensor, wave, without_floor

from pyro_msgp import GaussianBasis, GaussianKernel, MultiscaleModel, MultiscaleRegressor, log_density
from pyro_msgp._core import dataset
from pyro_msgp._objectives import fast_path as moments
from pyro_msgp._objectives import gaussian_noise as objectives
from pyro_msgp._objectives.gaussian_noise import exact_log_evidence
from pyro_msgp._predict.predictive import Predictive
from pyro_msgp._rkhs.features import FeatureMap

OBJECTIVES = ["evidence", "fitc", "vfe", "tight"]


def objective_of(name, X, y, priors, **options):
    """The model's log density with everything held fixed, which is its objective alone."""
    return log_joint(MultiscaleModel(X, priors={"intercept": 0.0} | priors, objective=name, **options), {}, X, y)


def exact_evidence(X, y, values):
    K = rbf(X, X, values["lengthscale"], values["variance"]) + values["noise_std"] ** 2 * torch.eye(len(X))
    return dist.MultivariateNormal(torch.zeros_like(y), K).log_prob(y)


def tied(values, centers):
    return {key: value for key, value in values.items() if key != "sigma"} | {"centers": centers}


@pytest.fixture
def fast_path(monkeypatch):
    """Sends small data down the fast path in several chunks, and records whether each attempt was kept."""
    kept, original = [], objectives._from_moments

    def recording(*args):
        sums = original(*args)
        kept.append(sums is not None)
        return sums

    monkeypatch.setattr(objectives, "_FEW_VALUES", 0)
    monkeypatch.setattr(objectives, "_from_moments", recording)
    monkeypatch.setattr(dataset, "row_chunks", lambda n, *_: [slice(k, k + 17) for k in range(0, n, 17)])
    return kept


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize("intercept", [0.7, dist.Normal(0.7, 2.0)], ids=["fixed", "normal"])
def test_equals_the_dense_formula(name, intercept):
    X, y = wave(d=2)
    loc, scale = (0.7, 0.0) if intercept == 0.7 else (intercept.loc.item(), 2.0)
    expected = Dense(**held_values(2)).objective(name, X, y - loc, scale)
    torch.testing.assert_close(objective_of(name, X, y, held_values(2) | {"intercept": intercept}), expected)


@pytest.mark.parametrize(("name", "approx"), [("evidence", "DTC"), ("fitc", "FITC"), ("vfe", "VFE")])
def test_tied_widths_give_pyros_sparse_gp(name, approx):
    X, y = wave(d=2)
    values = tied(held_values(2), X[:8])
    kernel = gp.kernels.RBF(2, values["variance"], values["lengthscale"])
    peer = gp.models.SparseGPRegression(
        X, y, kernel, X[:8].clone(), values["noise_std"] ** 2, approx=approx, jitter=1e-10
    )
    expected = poutine.trace(peer.model).get_trace().log_prob_sum().detach()
    torch.testing.assert_close(objective_of(name, X, y, values, basis="tied"), expected, rtol=1e-6, atol=0)

    new = 3 * randn(20, 2)
    fit = MultiscaleRegressor(basis="tied", objective=name, priors=values | {"intercept": 0.0}).fit(X, y)
    mean, std = Predictive(without_floor(fit)).mean_and_std(new, True)
    peer_mean, peer_variance = peer(new, noiseless=False)
    torch.testing.assert_close(mean, peer_mean.detach(), rtol=0, atol=1e-6)
    if name != "evidence":  # DTC adds diag(K − Q) to its predictions, which the model of "evidence" does not have.
        torch.testing.assert_close(std**2, peer_variance.detach(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_center_on_every_row_gives_the_exact_gp(name):
    X, y = wave(n=40)
    values, new = tied(held_values(), X), tensor([[-1.0], [0.3], [1.9]])
    torch.testing.assert_close(
        objective_of(name, X, y, values, basis="tied"), exact_evidence(X, y, values), rtol=0, atol=1e-5
    )

    kernel = gp.kernels.RBF(1, values["variance"], values["lengthscale"])
    peer_mean, peer_variance = gp.models.GPRegression(X, y, kernel, values["noise_std"] ** 2, jitter=0)(
        new, noiseless=True
    )
    fit = MultiscaleRegressor(basis="tied", objective=name, priors=values | {"intercept": 0.0}).fit(X, y)
    mean, std = map(torch.from_numpy, fit.predict(new, return_std=True, include_noise=False))
    torch.testing.assert_close(mean, peer_mean.detach(), rtol=0, atol=1e-6)
    torch.testing.assert_close(std**2, peer_variance.detach(), rtol=1e-4, atol=0)


@pytest.mark.parametrize("seed", range(10))
def test_vfe_is_below_tight_is_below_the_exact_evidence(seed):
    torch.manual_seed(seed)
    X, y = wave(d=2, seed=seed)
    values = tied(held_values(2), randn(12, 2)) | {"noise_std": 0.1 + 2 * rand()}
    priors = values | {"log_width": randn(12, 2)}
    assert objective_of("vfe", X, y, priors) < objective_of("tight", X, y, priors) < exact_evidence(X, y, values)


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize("intercept", [None, dist.StudentT(3.0, 0.0, 1.0)], ids=["collapsed", "sampled"])
def test_the_fast_objective_is_the_models_own_log_density(name, intercept, request):
    X, y = wave(d=2)
    model = MultiscaleModel(X, 5, objective=name, priors={"intercept": intercept})
    target = log_density(model, X, y)
    z = (0.3 * randn(len(target.start))).requires_grad_()
    values = {
        k: torch.distributions.biject_to(p.support)(target.unpack(z)[k]) for k, p in target.fixed_priors.items()
    }
    expected = log_joint(model, values, X, y)

    kept = request.getfixturevalue("fast_path")
    value = target(z)
    assert kept == [name in ("evidence", "vfe")]
    torch.testing.assert_close(value, expected, rtol=1e-11, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(each, z) for each in (value, expected)), rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_collapsing_is_integrating_out_the_explicit_models_weights(name):
    """p(y) = p(y, w) / p(w | y), at any w."""
    X, y = wave()
    values, white = held_values(), randn(4)
    explicit = MultiscaleModel(X, priors=values | {"intercept": 0.0}, objective=name, collapsed=False)
    trace = poutine.trace(poutine.condition(explicit, {"white_weights": white})).get_trace(X, y)
    dense = Dense(**values)
    joint = trace.log_prob_sum() + 0.5 * dense.gram.logdet()
    posterior = dist.MultivariateNormal(*dense.posterior(X, y, objective=name))
    expected = joint - posterior.log_prob(trace.nodes["weights"]["value"])
    torch.testing.assert_close(objective_of(name, X, y, values), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize("recompute", [False, slow(True)])
def test_gradcheck(name, recompute, fast_path, monkeypatch):
    if recompute:
        monkeypatch.setattr(objectives, "_MANY_VALUES", 0)
        monkeypatch.setattr(moments, "KEPT_VALUES", 0)
    data = dataset.Dataset(*wave(n=600 if recompute else 30, d=2))

    def objective(lengthscale, variance, centers, sigma, noise_std, offset):
        span = FeatureMap(GaussianKernel(lengthscale, variance), GaussianBasis(centers, sigma, scale="height"))
        return objectives.collapse(span, data, noise_std, name, offset, tensor(2.0)).log_objective

    inputs = (0.5 + 0.3 * rand(2), 1 + rand(), randn(3, 2), 0.4 + rand(3, 2), tensor(0.3), tensor(0.2))
    assert torch.autograd.gradcheck(objective, [t.requires_grad_() for t in inputs], fast_mode=True)
    assert torch.autograd.gradgradcheck(objective, inputs, fast_mode=True)


def test_the_fast_path_steps_aside_where_it_would_lose_digits(fast_path, monkeypatch):
    X = torch.linspace(-2, 2, 100, dtype=torch.float64)[:, None]
    y = X[:, 0].sin() + 1e-3 * randn(100)
    values = tied(held_values(), X) | {"lengthscale": tensor([1.5]), "noise_std": tensor(1e-3)}
    expected = exact_evidence(X, y, values)
    assert abs(objective_of("evidence", X, y, values, basis="tied") - expected) < 0.01
    assert fast_path == [False]

    monkeypatch.setattr(objectives, "_ROUNDING_LIMIT", float("inf"))
    try:
        error = abs(objective_of("evidence", X, y, values, basis="tied") - expected)
    except torch.linalg.LinAlgError:
        error = float("inf")
    assert error > 0.1


@pytest.mark.parametrize(("offset", "dtype"), [(1.7e9, torch.float64), (500, torch.float32)])
def test_the_fast_path_survives_uncentered_inputs(offset, dtype, fast_path):
    X, y = wave()
    X, values = (X + offset).to(dtype), held_values()
    values["centers"] = values["centers"] + offset
    torch.testing.assert_close(objective_of("vfe", X, y, values), Dense(**values).objective("vfe", X.double(), y))
    assert fast_path == [True]


def test_fit_takes_the_fast_path(monkeypatch):
    sizes = []
    monkeypatch.setattr(objectives, "moments", lambda *args: sizes.append(len(args[1])) or moments.moments(*args))
    with pytest.warns(UserWarning, match="max_iter=5"):
        MultiscaleRegressor(20, max_iter=5, random_state=0).fit(*wave(n=4000, d=2))
    assert sizes.count(4000) > 5


def test_the_exact_evidence_and_its_gradient():
    X, y = wave(n=15, d=2)
    values = held_values(2)

    def evidence(lengthscale, variance, noise_std, y):
        return exact_log_evidence(GaussianKernel(lengthscale, variance), dataset.Dataset(X, y), noise_std)

    inputs = [
        t.clone().requires_grad_() for t in (values["lengthscale"], values["variance"], values["noise_std"], y)
    ]
    torch.testing.assert_close(evidence(*inputs), exact_evidence(X, y, values))
    assert torch.autograd.gradcheck(evidence, inputs)
    assert torch.autograd.gradgradcheck(evidence, inputs, fast_mode=True)
