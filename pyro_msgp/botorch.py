"""A surrogate for Bayesian optimization with BoTorch. It needs the extra ``botorch``."""

import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from ._estimators.regressor import MultiscaleRegressor
from ._families.radial import RadialMaternKernel
from ._loading import load
from ._predict.posterior import Posterior as Fit
from ._predict.predictive import Predictive
from ._predict.variance import Rivals

try:
    from botorch.acquisition.objective import PosteriorTransform
    from botorch.models.model import Model
    from botorch.posteriors import GPyTorchPosterior, Posterior
    from gpytorch.distributions import MultivariateNormal
except ImportError as error:
    raise ImportError("pyro_msgp.botorch needs the botorch package: pip install botorch") from error

__all__ = ["MultiscaleSurrogate"]

_OF_THE_RUN = {"random_state", "n_jobs", "verbose", "device", "time_limit", "max_iter", "callback"}
"""The settings that say nothing about the model."""


class MultiscaleSurrogate(Model):
    """A BoTorch ``Model`` of one outcome, which is fitted when it is made. It scales the data itself.

    Its posterior is the normal with the regressor's mean and covariance, and can be differentiated in the inputs.
    As in BoTorch's own models, the background's kernel is taken as known. Its uncertainty is largest far from all
    rows, and would draw the search there.

    Args:
        train_X, train_Y: Rows (n, d), and outcomes (n, 1).
        train_Yvar: Each outcome's known noise variance, (n, 1). It adds to the fitted noise. As in BoTorch's
            own models, ``observation_noise=True`` gives a new observation the mean of these.
        options: Settings of ``MultiscaleRegressor``. Unless one of them concerns the model, the ``background``
            is a ``RadialMaternKernel`` with ``nu=2.5``.

    Attributes:
        regressor: The fitted ``MultiscaleRegressor``. ``state_dict`` holds it, and ``load_state_dict`` replaces
            it.

    Example:
        >>> from pyro_msgp.botorch import MultiscaleSurrogate
        >>> surrogate = MultiscaleSurrogate(torch.tensor(X), torch.tensor(y)[:, None], n_basis=1, random_state=0)
        >>> surrogate.posterior(torch.zeros(5, 2, 1, dtype=torch.float64)).mean.shape
        torch.Size([5, 2, 1])
    """

    def __init__(self, train_X: Tensor, train_Y: Tensor, train_Yvar: Tensor | None = None, **options: Any) -> None:
        super().__init__()
        if train_Y.ndim > 1 and train_Y.shape[1:] != (1,):
            raise ValueError(
                f"train_Y must have shape (n, 1); got {tuple(train_Y.shape)}. For several, use a ModelList."
            )
        if options.keys() <= _OF_THE_RUN:
            options["background"] = _plain_background(train_X, train_Y)
        regressor = MultiscaleRegressor(device=train_X.device, verbose=False).set_params(**options)
        with warnings.catch_warnings():
            # Here that is the usual case.
            warnings.filterwarnings("ignore", "The data look free of noise")
            self.regressor = regressor.fit(train_X, train_Y, None if train_Yvar is None else train_Yvar.sqrt())
        if self._fit.likelihood.link != "identity":
            raise ValueError("A surrogate needs Gaussian or Student-t noise.")
        known = train_X.new_zeros(1) if train_Yvar is None else train_Yvar.detach()
        self.register_buffer("known_variance", known.double().mean())

    @property
    def _fit(self) -> Fit:
        return self.regressor.__msgp_result__(False).posterior

    def get_extra_state(self) -> Tensor:
        # The fit goes into ``state_dict`` as the bytes of its file, since its shapes differ from fit to fit.
        with TemporaryDirectory() as folder:
            self.regressor.save(path := Path(folder, "fit"))
            return torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        with TemporaryDirectory() as folder:
            (path := Path(folder, "fit")).write_bytes(state.cpu().numpy().tobytes())
            self.regressor = load(path, self._fit.device)

    @property
    def num_outputs(self) -> int:
        return 1

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size()

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        """At ``X`` (..., q, d), jointly over q. The rest are BoTorch's ``output_indices``, which can only be [0],
        ``observation_noise`` and ``posterior_transform``."""
        fit = self._fit
        if X.ndim < 2 or X.shape[-1] != fit.n_features or output_indices not in (None, [0]):
            raise ValueError(f"X must have shape (..., q, {fit.n_features}), and there is one output.")
        sets = X.to(fit.spread).reshape(-1, *X.shape[-2:])
        mean, covariance = fit.latent(sets.flatten(0, 1)), Predictive(fit).covariance(sets, (Rivals,))

        noise = fit.noise_scale * Predictive(fit).fitted_noise(X.to(fit.spread).flatten(0, -2)).mean(0)
        noise = noise.expand(mean.numel()).view(X.shape[:-1])
        added = (
            observation_noise[..., 0].to(noise)
            if isinstance(observation_noise, Tensor)
            else observation_noise * (noise + self.known_variance.to(noise))
        )
        mean, covariance = mean.view(X.shape[:-1]), covariance.view(*X.shape[:-1], -1)
        # Repeated points, and rounding at the data, would leave it singular.
        covariance = covariance + torch.diag_embed(
            added + 1e-3 * noise + 1e-9 * covariance.diagonal(dim1=-2, dim2=-1)
        )
        result = GPyTorchPosterior(MultivariateNormal(mean.to(X), covariance.to(X)))
        return result if posterior_transform is None else posterior_transform(result, X=X)


def _plain_background(X: Tensor, y: Tensor) -> RadialMaternKernel:
    """The default one warps each input toward its ranks and fits it a curve, which suits rows that were measured.

    An optimizer crowds its rows around its best guess. On the Hartmann function the default's regret was then 0.3
    to 1.2, and this one's at most 0.2.
    """
    X, y = X.detach().double(), y.detach().double()
    sizes = (X.amax(0) - X.amin(0)) / 2, y.var(correction=0)
    # These only center the priors. The fit itself names what is wrong with constant or infinite data.
    lengthscale, variance = (each.where(each.isfinite() & (each > 0), 1.0) for each in sizes)
    return RadialMaternKernel(lengthscale, variance, nu=2.5)
