"""The exact GP, as a model with a copy of the kernel on every row."""

from dataclasses import replace

from torch import Tensor

from .._math.exact import exact_log_evidence
from .._math.rows import Rows
from .._pyro.model import MultiscaleModel
from .._pyro.sites import factor
from .fitter import Stage, settle
from .lbfgs import minimize
from .progress import Monitor
from .starts import latent_only
from .target import Call, Target, Values


def fit_exact(model: MultiscaleModel, rows: Rows, pilot: Values, max_iter: int, monitor: Monitor) -> Stage:
    """The model's own objective is the same number, at ten times the cost."""
    rows, prior = rows.to(model._layout.device), model._intercept_prior

    def exact_gp() -> None:
        kernel, values = model._layout.sample_kernel(), model._sample_others()
        noise_std = values["noise_std"] if rows.known_std is None else values["noise_std"].hypot(rows.known_std)
        offset, std = (values["intercept"], None) if prior is None else (prior.loc, prior.scale)
        factor("evidence", exact_log_evidence(kernel, rows.X, rows.y - offset, noise_std, std))

    def on_step(loss: float, z: Tensor) -> bool:
        return monitor.step(loss, lambda: settle(model, rows, target.values(z)).values)

    target = Target(Call(exact_gp), latent_only(model, pilot))
    optimum = minimize(lambda z: -target.log_density(z), target.start, max_iter, 0.1, on_step)
    return replace(settle(model, rows, target.values(optimum.point)), optimum=optimum)
