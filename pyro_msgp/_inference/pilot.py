"""An exact GP on some of the rows, which finds the kernel's scales and the inputs that matter.

From plain starts, a fit in many dimensions explains everything as noise.
"""

import torch

from .._math.cells import some_rows
from .._math.exact import exact_log_evidence
from .._math.kernels import GaussianKernel
from .._math.rows import Rows
from .._pyro.likelihoods import Gaussian
from .._pyro.model import MultiscaleModel
from .._pyro.sites import factor
from .lbfgs import minimize, value_and_gradient
from .target import Call, Target, Values


def fit_pilot(model: MultiscaleModel, rows: Rows, seed: int) -> Values:
    """Values for those of "lengthscale", "variance" and "noise_std" that are latent, or none if that fails."""
    layout, sites = model._layout, model._layout.sites
    if not layout.kernel._decays:
        return {}
    # Telling the inputs that matter from the others takes more rows as d grows.
    rows = rows[some_rows(rows.X, min(1200, 300 + 50 * layout.n_features), seed)].to(layout.device)
    y = model._likelihood.as_regression(rows.y)
    noise = model._sites.get("noise_std") or Gaussian().sites(model._y_unit, {})["noise_std"]

    def exact_gp() -> None:
        # Other kernels' scales are close enough to the Gaussian one's, which is the quickest.
        kernel, noise_std = (
            GaussianKernel(sites["lengthscale"].sample(), sites["variance"].sample()),
            noise.sample(),
        )
        noise_std = noise_std if rows.known_std is None else noise_std.hypot(rows.known_std)
        factor("evidence", exact_log_evidence(kernel, rows.X, y - y.mean(0), noise_std))

    try:
        target = Target(Call(exact_gp))
    except torch.linalg.LinAlgError:
        return {}  # The noise is held so low that only the sparse model can be factored.
    if not target.blocks or value_and_gradient(target.log_density, target.start) is None:
        return {}
    optimum = minimize(lambda z: -target.log_density(z, jacobian=True), target.start, max_iter=100, tol=1.0)
    return target.values(optimum.point)
