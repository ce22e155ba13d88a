import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoDelta
from scipy import stats
from support import Dense, assert_moments, held_values, paper_gram, rand, randn, tensor, wave
from torch.distributions import kl_divergence

from pyro_msgp import GaussianBasis, GaussianKernel, MultiscalePrior, run_nuts


def make(kernel_batch=(), basis_batch=(), **options):
    kernel = GaussianKernel(0.5 + 0.3 * rand(*kernel_batch, 2), 1 + rand(*kernel_batch))
    return MultiscalePrior(
        kernel, GaussianBasis(randn(*basis_batch, 4, 2), 0.4 + rand(*basis_batch, 4, 2)), **options
    )


def dense(prior):
    precision = paper_gram(prior.basis.centers, prior.basis.sigma, prior.kernel.lengthscale, prior.kernel.variance)
    return dist.MultivariateNormal(torch.zeros_like(precision[0]), precision_matrix=precision)


def test_it_is_the_dense_normal():
    prior = make()
    expected, values = dense(prior), 3 * randn(10, 4)
    torch.testing.assert_close(prior.log_prob(values), expected.log_prob(values))
    torch.testing.assert_close(prior.entropy(), expected.entropy())
    for name in ("mean", "mode", "variance", "stddev", "covariance_matrix"):
        torch.testing.assert_close(getattr(prior, name), getattr(expected, name))


def test_unnormalized_is_half_the_squared_norm():
    prior, weights = make(normalized=False), randn(4)
    torch.testing.assert_close(prior.log_prob(weights), -0.5 * weights @ dense(prior).precision_matrix @ weights)


def test_samples_fit():
    prior = make()
    draws, expected = prior.sample((20_000,)), dense(prior)
    squared_norms = ((draws @ expected.precision_matrix) * draws).sum(-1)
    assert stats.kstest(squared_norms, stats.chi2(4).cdf).pvalue > 1e-3
    for direction in randn(5, 4):
        scale = (direction @ expected.covariance_matrix @ direction).sqrt().item()
        assert stats.kstest(draws @ direction, stats.norm(0, scale).cdf).pvalue > 1e-3


@pytest.mark.parametrize(("kernel", "basis", "batch"), [((), (), ()), ((3,), (), (3,)), ((2, 1), (3,), (2, 3))])
def test_shapes_and_expand(kernel, basis, batch):
    prior = make(kernel, basis)
    wider = prior.expand((5, *batch))
    assert isinstance(wider, MultiscalePrior)
    for each, shape in [(prior, batch), (wider, (5, *batch))]:
        assert (each.batch_shape, each.event_shape) == (shape, (4,))
        assert each.rsample((7,)).shape == (7, *shape, 4)
        assert each.log_prob(randn(4)).shape == each.entropy().shape == shape
        assert each.mean.shape == each.variance.shape == (*shape, 4)
    draws = wider.sample()
    assert not torch.equal(draws[0], draws[1])
    torch.testing.assert_close(wider.log_prob(draws), prior.log_prob(draws))


def test_batch_members_are_their_own_priors():
    prior, weights = make((2, 1), (3,)), randn(4)
    kernel = GaussianKernel(prior.kernel.lengthscale[1, 0], prior.kernel.variance[1, 0])
    single = MultiscalePrior(kernel, GaussianBasis(prior.basis.centers[2], prior.basis.sigma[2]))
    torch.testing.assert_close(prior.log_prob(weights)[1, 2], dense(single).log_prob(weights))
    with pytest.raises(ValueError, match="Cannot expand"):
        prior.expand((3,))


@pytest.mark.parametrize("normalized", [True, False])
def test_gradcheck(normalized):
    def outputs(lengthscale, variance, centers, sigma, weights):
        prior = MultiscalePrior(GaussianKernel(lengthscale, variance), GaussianBasis(centers, sigma), normalized)
        torch.manual_seed(1)
        return prior.log_prob(weights), prior.rsample(), prior.entropy(), prior.variance

    inputs = (0.5 + 0.3 * rand(2), 1 + rand(), randn(3, 2), 0.4 + rand(3, 2), randn(3))
    assert torch.autograd.gradcheck(outputs, [t.requires_grad_() for t in inputs])


def test_kl_divergence():
    prior, root = make(), randn(3, 4, 4)
    full = dist.MultivariateNormal(randn(3, 4), root @ root.mT + torch.eye(4))
    torch.testing.assert_close(kl_divergence(full, prior), kl_divergence(full, dense(prior)))
    loc, scale = randn(4), 0.5 + rand(4)
    expected = kl_divergence(dist.MultivariateNormal(loc, scale_tril=scale.diag()), dense(prior))
    torch.testing.assert_close(kl_divergence(dist.Normal(loc, scale).to_event(1), prior), expected)


@pytest.mark.parametrize("narrow", [0.5, 0.3, 0.0, -1.0])
def test_a_narrow_width_is_refused_or_has_density_zero(narrow):
    sigma = tensor([[[1.0], [1.0]], [[1.0], [narrow]]]).requires_grad_()
    kernel, basis = GaussianKernel([1.0]), GaussianBasis([[0.0], [1.0]], sigma, scale="height")
    with pytest.raises(ValueError, match=r"Basis function 1 .* lengthscale²/2 = 0\.5.* infinite norm"):
        MultiscalePrior(kernel, basis)
    for normalized in (True, False):
        for scale in ("area", "height"):
            basis = GaussianBasis([[0.0], [1.0]], sigma, scale=scale)
            prior = MultiscalePrior(kernel, basis, normalized, validate_args=False)
            good, bad = prior.log_prob(tensor([0.3, 0.2]))
            assert good.isfinite()
            assert bad == -math.inf
            assert torch.autograd.grad(good, sigma)[0][0].isfinite().all()
    assert prior.sample().isnan().tolist() == [[False, False], [True, True]]


def test_validation_follows_pyro():
    with pyro.validation_enabled(False):
        prior = MultiscalePrior(GaussianKernel([1.0]), GaussianBasis([[0.0]], 0.1))
    assert prior.log_prob(tensor([1.0])) == -math.inf
    with pytest.raises(ValueError, match="event_shape"):
        make().log_prob(randn(3))


@pytest.mark.parametrize(
    ("scale", "dtype"), [("area", torch.float64), ("height", torch.float64), ("height", torch.float32)]
)
def test_finite_in_a_hundred_dimensions(scale, dtype):
    kernel = GaussianKernel(torch.full((100,), 10.0, dtype=dtype))
    centers = randn(6, 100).to(dtype).requires_grad_()
    prior = MultiscalePrior(kernel, GaussianBasis.from_unconstrained(kernel, centers, randn(6, 100), scale=scale))
    draws = prior.rsample((2000,)).detach()
    log_prob = prior.log_prob(draws).mean()
    assert prior.variance.isfinite().all()
    assert torch.autograd.grad(log_prob, centers)[0].isfinite().all()
    assert -log_prob.item() == pytest.approx(prior.entropy().item(), abs=0.2)


def test_coinciding_basis_functions_are_unlikely_but_do_not_fail():
    def at_zero(gap):
        return MultiscalePrior(GaussianKernel([1.0]), GaussianBasis([[0.0], [gap]], 1.0)).log_prob(
            tensor([0.0, 0.0])
        )

    assert -math.inf < at_zero(0.0) < at_zero(1e-3) - 5 < at_zero(1.0) - 10


class TestInAModel:
    values = held_values()
    X, y = wave()
    mean, covariance = Dense(**values).posterior(X, y)

    def model(self):
        kernel = GaussianKernel(self.values["lengthscale"], self.values["variance"])
        basis = GaussianBasis(self.values["centers"], self.values["sigma"], scale="height")
        weights = pyro.sample("weights", MultiscalePrior(kernel, basis))
        with pyro.plate("data", len(self.X)):
            pyro.sample("obs", dist.Normal(basis(self.X) @ weights, self.values["noise_std"]), obs=self.y)

    def train(self, guide, elbo, steps):
        svi = SVI(self.model, guide, pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.02 ** (1 / steps)}), elbo)
        for _ in range(steps):
            svi.step()

    def test_autodelta(self):
        guide = AutoDelta(self.model)
        self.train(guide, pyro.infer.Trace_ELBO(), 400)
        torch.testing.assert_close(guide.median()["weights"], self.mean, atol=2e-3, rtol=0)

    @pytest.mark.slow
    def test_analytic_kl_in_svi(self):
        def guide():
            tril = pyro.param("tril", 0.1 * torch.eye(4).double(), dist.constraints.lower_cholesky)
            pyro.sample("weights", dist.MultivariateNormal(pyro.param("loc", tensor([0.0] * 4)), scale_tril=tril))

        self.train(guide, TraceMeanField_ELBO(), 1000)
        torch.testing.assert_close(pyro.param("loc").detach(), self.mean, atol=0.05, rtol=0)
        torch.testing.assert_close(
            pyro.param("tril").detach().norm(dim=1), self.covariance.diag().sqrt(), atol=0, rtol=0.25
        )

    def test_nuts(self):
        result = run_nuts(self.model, num_chains=2, num_warmup=100, n_jobs=1, random_state=0)
        assert_moments(result.samples["weights"], self.mean, self.covariance, effective=700)


@pytest.mark.parametrize("peek", [lambda prior: prior.sample(), torch.no_grad()(lambda prior: prior.variance)])
def test_work_without_a_gradient_leaves_later_ones_as_they_were(peek):
    def gradient(first):
        centers = tensor([[0.0], [0.7], [2.0]]).requires_grad_()
        prior = MultiscalePrior(GaussianKernel(1.0), GaussianBasis(centers, sigma=1.0, scale="height"))
        first(prior)
        return torch.autograd.grad(prior.log_prob(tensor([0.5, -1.0, 0.3])) + prior.variance.sum(), centers)[0]

    torch.testing.assert_close(gradient(peek), gradient(lambda prior: None))
