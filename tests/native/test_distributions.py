"""Every distribution of Pyro, as a prior and as a likelihood: compiled, or listed in the docs as not."""

import inspect
import re
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch
from support import randn, tensor

from pyro_msgp import log_density
from pyro_msgp._density.engine import Compiled
from pyro_msgp._native.marks import NotCompilable

T = torch.arange(1.0, 4, dtype=torch.float64)
EYE, ONE = torch.eye(3, dtype=torch.float64), tensor(1.0)


def mvn(a, s, size=3):
    return dist.MultivariateNormal(a + torch.arange(size).double(), s * torch.eye(size).double() + 0.1)


def hidden(a, s):
    return mvn(a, s), 0.5 * s * EYE, mvn(a, s), EYE + 0.1 * a, mvn(a, s)


def chances(a):
    return {"logits": a * T}


def each(names, *arguments):
    """A real number is a, a positive one s, and a chance p."""
    return {
        name: lambda a, s: [{"a": a, "s": s, "p": a.sigmoid()}.get(x, x) for x in arguments]
        for name in names.split()
    }


ARGUMENTS = {
    **each("Normal Cauchy Laplace Gumbel LogNormal Logistic SoftLaplace VonMises", "a", "s"),
    **each("Exponential HalfNormal HalfCauchy Chi2 Poisson", "s"),
    **each("Gamma Beta InverseGamma Weibull Kumaraswamy FisherSnedecor GammaPoisson", "s", "s"),
    **each("AsymmetricLaplace SkewLogistic", "a", "s", "s"),
    **each("Bernoulli ContinuousBernoulli Geometric", "p"),
    **each("RelaxedBernoulli RelaxedBernoulliStraightThrough NegativeBinomial", "s", "p"),
    **each("Binomial ExtendedBinomial", 7, "p"),
    **each("BetaBinomial ExtendedBetaBinomial", "s", "s", 7),
    **each("SoftAsymmetricLaplace", "a", "s", "s", "s"),
    **each("StudentT", "s", "a", "s"),
    **each("Pareto", ONE, "s"),
    **each("AffineBeta", "s", "s", ONE, ONE),
    **each("LKJ LKJCholesky LKJCorrCholesky", 3, "s"),
    **each("LogNormalNegativeBinomial", "s", "a", "s"),
    **each("SineBivariateVonMises", "a", "a", "s", "s", "p"),
    "Uniform": lambda a, s: (-s - 5, s + 5),
    "Stable": lambda a, s: (1 + a.sigmoid(), 0.3, s, a),
    "StableWithLogProb": lambda a, s: (1 + a.sigmoid(), 0.3, s, a),
    "Dirichlet": lambda a, s: (s * T,),
    "DirichletMultinomial": lambda a, s: (s * T, 6),
    "Categorical": lambda a, s: (None, a * T),
    "OneHotCategorical": lambda a, s: (None, a * T),
    "OneHotCategoricalStraightThrough": lambda a, s: (None, a * T),
    "Multinomial": lambda a, s: (6, None, a * T),
    "OrderedLogistic": lambda a, s: (a, s * T),
    "RelaxedOneHotCategorical": lambda a, s: (s, None, a * T),
    "RelaxedOneHotCategoricalStraightThrough": lambda a, s: (s, None, a * T),
    "LogisticNormal": lambda a, s: (a * T, s * T),
    "MultivariateNormal": lambda a, s: (a * T, s * EYE + 0.1),
    "OMTMultivariateNormal": lambda a, s: (a * T, s * EYE),
    "AVFMultivariateNormal": lambda a, s: (a * T, s * EYE, torch.ones(2, 1, 3).double()),
    "LowRankMultivariateNormal": lambda a, s: (a * T, a * T[:, None], s * T),
    "MultivariateStudentT": lambda a, s: (s, a * T, s * EYE),
    "Wishart": lambda a, s: (s + 4, s * EYE),
    "ProjectedNormal": lambda a, s: (a * T,),
    "VonMises3D": lambda a, s: (s * T,),
    "GroupedNormalNormal": lambda a, s: (a * T[:2], s * T[:2], s * T, torch.tensor([0, 1, 1])),
    "MixtureOfDiagNormals": lambda a, s: (a * EYE, s + EYE, a * T),
    "MixtureOfDiagNormalsSharedCovariance": lambda a, s: (a * EYE, s * T, a * T),
    "MixtureSameFamily": lambda a, s: (dist.Categorical(logits=a * T), dist.Normal(a * T, s)),
    "MaskedMixture": lambda a, s: (T > 1, dist.Normal(a, s), dist.Cauchy(a, s)),
    "FoldedDistribution": lambda a, s: (dist.Normal(a, s),),
    "SineSkewed": lambda a, s: (dist.VonMises(a * T[:1], s).to_event(1), a.tanh()[None]),
    "TransformedDistribution": lambda a, s: (dist.Normal(a, s), dist.transforms.SoftplusTransform()),
    "Independent": lambda a, s: (dist.Normal(a * T, s), 1),
    "MaskedDistribution": lambda a, s: (dist.Normal(a * T, s), T > 1),
    "ImproperUniform": lambda a, s: (dist.constraints.positive, (), ()),
    "NanMaskedNormal": lambda a, s: (a * T, s),
    "NanMaskedMultivariateNormal": lambda a, s: (a * T, s * EYE),
    "GaussianHMM": lambda a, s: (*hidden(a, s), None, 4),
    "IndependentHMM": lambda a, s: (
        dist.GaussianHMM(
            mvn(a, s, 1).expand([2]), EYE[:1, :1], mvn(a, s, 1), EYE[:1, :1], mvn(a, s, 1), duration=4
        ),
    ),
    "CoalescentTimes": lambda a, s: (T, s),
    "ZeroInflatedPoisson": lambda a, s: (s, {"gate": a.sigmoid()}),
    "ZeroInflatedNegativeBinomial": lambda a, s: (s, {"logits": a, "gate_logits": a}),
    "ZeroInflatedDistribution": lambda a, s: (dist.Poisson(s), {"gate": a.sigmoid()}),
}
NO_SAMPLER = {"ImproperUniform": ONE, "VonMises3D": T / T.norm(), "GroupedNormalNormal": T}
NO_SAMPLER |= {"LogNormalNegativeBinomial": T}
NO_SAMPLER |= dict.fromkeys(["NanMaskedNormal", "NanMaskedMultivariateNormal"], T.where(T < 3, torch.nan))
OTHERS = {
    # These fail in torch itself, in the gradient and in float64.
    "GaussianScaleMixture",
    "GeneralizedPareto",
    # Base classes, and those with no density to differentiate, or with no values of their own.
    *"Distribution TorchDistribution ExponentialFamily Delta Empirical Rejector Unit LinearHMM".split(),  # noqa: SIM905
    *"ExpandedDistribution ConditionalDistribution ConditionalTransformedDistribution".split(),  # noqa: SIM905
    # Over graphs and sequences, or with no sampler. They compile or fall back like any code of a user's.
    *"SpanningTree OneOneMatching OneTwoMatching TruncatedPolyaGamma DiscreteHMM GaussianMRF".split(),  # noqa: SIM905
    *"GammaGaussianHMM CoalescentTimesWithRate".split(),  # noqa: SIM905
}
PAGE = (Path(__file__).parents[2] / "docs" / "inference.md").read_text("utf-8")
LISTED = set(re.findall(r"`(\w+)`", re.search(r"These distributions run in torch:.*?\n\n", PAGE, re.DOTALL)[0]))


def build(name, a, s):
    *arguments, last = ARGUMENTS[name](a, s)
    kind = getattr(dist, name)
    return kind(*arguments, **last) if isinstance(last, dict) else kind(*arguments, last)


def test_none_is_left_out():
    kinds = (torch.distributions.Distribution, dist.Distribution)
    names = {name for name, kind in vars(dist).items() if inspect.isclass(kind) and issubclass(kind, kinds)}
    assert not names - ARGUMENTS.keys() - OTHERS


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ARGUMENTS)
def test_it_compiles_or_is_listed(name):
    if not hasattr(dist, name):
        pytest.skip("This version of Pyro or torch lacks it.")
    example = build(name, tensor(0.3), tensor(1.2))
    observed = NO_SAMPLER[name] if name in NO_SAMPLER else example.sample()
    try:
        as_prior = bool(torch.distributions.biject_to(example.support)) and name not in NO_SAMPLER.keys() - {
            "ImproperUniform"
        }
    except NotImplementedError:
        as_prior = False

    def model():
        a, s = pyro.sample("a", dist.Normal(tensor(0.3), 0.1)), pyro.sample("s", dist.Gamma(tensor(60.0), 50.0))
        pyro.sample("obs", build(name, a, s), obs=observed)
        if as_prior:
            pyro.sample("x", build(name, a, s))

    density = log_density(model, jacobian=True)
    try:
        compiled = Compiled.of(density, density.start)
    except NotCompilable as reason:
        assert name in LISTED, reason  # noqa: PT017
        return
    # Before 1.9.2, Pyro's does not branch.
    assert name not in LISTED or (name, pyro.__version__[:5]) == ("SineBivariateVonMises", "1.9.1")
    for z in density.start + 0.1 * randn(3, len(density.start)):
        with pyro.validation_enabled(False):
            expected = density.value_and_gradient(z)
        assert expected[0] > -1e6
        torch.testing.assert_close(compiled(z), expected, rtol=1e-6, atol=1e-6)
